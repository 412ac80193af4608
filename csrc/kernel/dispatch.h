// The code that takes a call's batches, and the loop over a tile's.
#pragma once

#include "batch.h"
#include "float8.h"

namespace qknorm {
namespace {

template <class Real>
using BatchFunction = void (*)(const Tile<Real>&, const Grid<Real>&);

// In a batch's place, for groups that are too long for one.
template <class Format, class Variant, bool Backward, class Real = typename Format::Real>
void run_groups(const Tile<Real>& tile, const Grid<Real>& grid) {
  const int64_t group = tile.whole_projection ? grid.heads : 1;
  for (int64_t l = 0; l < grid.lines; ++l) {
    for (int64_t h = 0; h < grid.heads; h += group) {
      Group<Format, Variant, Backward>::run(tile, {grid.at(l, h), 1, group, {}, grid.head});
    }
  }
}

template <class Variant, class Real>
bool fits(const Tile<Real>& tile) {
  const bool same_size = Variant::kDim == tile.dim && Variant::kDim == 2 * tile.pairs;
  const bool same_form = Variant::form == tile.variant.form && tile.variant.to_second == 0;
  return same_form && (Variant::kDim == 0 || same_size);
}

// The code for the first of the variants that fits.
template <class Format, bool Backward, class Real, class... Variants>
BatchFunction<Real> batch_function(const Tile<Real>& tile, bool is_long, List<Variants...>) {
  if (is_long) {
    using RmsNorm = std::conditional_t<sizeof...(Variants) != 0, Fixed<kGemma>, AnyVariant>;
    return fits<Fixed<kGemma>>(tile) ? &run_groups<Format, RmsNorm, Backward>
                                     : &run_groups<Format, AnyVariant, Backward>;
  }
  using Batches = Batch<Format, Backward>;
  BatchFunction<Real> found = &Batches::template run<AnyVariant>;
  (void)((fits<Variants>(tile) && (found = &Batches::template run<Variants>)) || ...);
  return found;
}

// The batch begins at head `first` of its lines.
template <class Real>
void run_staged(const Tile<Real>& tile, const Grid<Real>& batch, int64_t first, int item_size,
                BatchFunction<Real> run_batch) {
  const int64_t row = tile.dim * (tile.target == kFloat32 ? 4 : item_size);
  Grid<Real> staged = batch;
  staged.first.out = tile.staging, staged.head.out = row, staged.line.out = batch.heads * row;
  run_batch(tile, staged);
  if (tile.target == kFloat32) return store_float8(tile, batch, first);
  const int64_t together = batch.line.out == staged.line.out ? batch.lines : 1;
  for (int64_t l = 0; l < batch.lines; l += together) {
    const Rows<Real> rows = batch.at(l, 0);
    copy_bytes(rows.out, staged.at(l, 0).out, together * staged.line.out, true, rows.x,
               2 * tile.x_ahead);
  }
}

template <int ItemSize, class Real>
void run_tile(const Tile<Real>& tile, BatchFunction<Real> run_batch) {
  const Grid<Real>& all = tile.grid;
  Grid<Real> batch = all;
  for (int64_t l = 0; l < all.lines; l += tile.batch_lines) {
    batch.lines = all.lines - l < tile.batch_lines ? all.lines - l : tile.batch_lines;
    for (int64_t h = 0; h < all.heads; h += tile.batch_heads) {
      batch.heads = all.heads - h < tile.batch_heads ? all.heads - h : tile.batch_heads;
      batch.first = all.at(l, h);
      tile.staging ? run_staged(tile, batch, h, ItemSize, run_batch) : run_batch(tile, batch);
    }
  }
}

}  // namespace
}  // namespace qknorm
