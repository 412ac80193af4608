// A tile's heads, a batch at a time: measure them, take all their roots at once, write them.
//
// Both passes take one chunk of every head before the next chunk of any. So whatever depends on the
// head size, such as where the rotated part ends and how much of the last vector counts, is worked
// out once for a batch, and the weight and the angles stay in registers if the heads share them.
//
// Adding up a vector's lanes, the root and the division are a long wait for one head. With a head
// in each lane, a batch waits once. A head's result does not depend on its place in a batch.
#pragma once

#include "group.h"

namespace qknorm {
namespace {

template <class Format, bool Backward>
class Batch {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using Mask = decltype(V{} == V{});

 public:
  template <class Variant>
  static void run(const Tile<Real>& tile, const Grid<Real>& grid) {
    Batch batch(tile, grid);
    const Variant variant(tile.variant);
    if (variant.is(kNoNorm)) return batch.write<Variant>(grid, 0);
    batch.measure(variant);
    if (__builtin_expect(batch.take_roots(), 1)) return batch.write<Variant>(grid, 0);
    batch.write_each(&Batch::write<Variant>);
  }

 private:
  QKNORM_INLINE Batch(const Tile<Real>& tile, const Grid<Real>& grid)
      : tile_(tile), grid_(grid), count_(grid.lines * grid.heads) {}

  // Calls visit(of), where of(terms) is one of the terms that this form needs.
  template <class Variant, class Visit>
  static QKNORM_INLINE void each_sum(Variant variant, Visit visit) {
    visit([](auto& terms) QKNORM_LAMBDA -> auto& { return terms.vv; });
    if (variant.is(kCentred)) visit([](auto& terms) QKNORM_LAMBDA -> auto& { return terms.v; });
    if (!Backward) return;
    visit([](auto& terms) QKNORM_LAMBDA -> auto& { return terms.hv; });
    if (variant.is(kCentred)) visit([](auto& terms) QKNORM_LAMBDA -> auto& { return terms.h; });
  }

  template <class Variant>
  QKNORM_INLINE void measure(Variant variant) {
    // If nothing has to be rotated yet, the channels may come in any order.
    const int64_t pairs = Backward || variant.is(kAfterRope) || Variant::kDim ? tile_.pairs : 0;
    if (pairs) measure<Variant, true>(pairs);
    if (2 * pairs < tile_.dim) measure<typename Variant::Unrotated, false>(pairs);
  }

  // The channels that rotate, or the rest.
  template <class Variant, bool Rotated>
  __attribute__((noinline)) void measure(int64_t pairs) {
    const Variant variant(tile_.variant);
    const Strides step{grid_.head.x, grid_.head.dy};
    const bool own_tables = !grid_.shares_tables();
    const auto add = [&](auto chunk, Rows<Real> rows, int64_t i, int64_t end) QKNORM_LAMBDA {
      ChunkMaths maths(Format{}, variant, chunk, rows);
      auto input = prefetcher<Variant>(chunk, grid_, rows.x, step.x, tile_.x_ahead);
      while (true) {
        if (Backward) input.next();
        const auto u = maths.u(rows.x);
        Terms<V> terms = maths.terms(u, Backward ? maths.g(rows.dy) : u);
        if (chunk.slot > 0) {
          each_sum(variant, [&](auto of) QKNORM_LAMBDA { of(terms) += of(sums_)[i]; });
        }
        each_sum(variant, [&](auto of) QKNORM_LAMBDA { of(sums_)[i] = of(terms); });
        if (Variant::kDim || ++i == end) break;
        rows = rows + step;
        if (own_tables) maths.next_tables(rows, grid_.head);
      }
    };
    sweep<Variant, Rotated>({tile_.dim, pairs, variant.is(kInterleaved)}, grid_, add);
  }

  // Returns whether every head is safe.
  __attribute__((noinline)) bool take_roots() {
    const AnyVariant variant = tile_.variant;
    if (tile_.whole_projection) each_sum(variant, [&](auto of) QKNORM_LAMBDA { pool(of(sums_)); });
    const bool centred = variant.is(kCentred);
    const Real share = Real(tile_.inverse_count), eps = Real(tile_.eps);
    Mask all_safe = V{} == V{};
    for (int64_t i = 0; i < count_; i += kLanes<Real>) {
      Terms<V> means{};
      each_sum(variant, [&](auto of) QKNORM_LAMBDA {
        of(means) = sum_each(of(sums_) + i, int(count_ - i)) * share;
      });
      const auto m = Moments<V>::of(means, centred);
      const V r = 1 / square_root(m.variance + eps), slope = -m.covariance * r;
      const Mask safe = is_safe<Real>(m, m.variance + eps);
      all_safe &= safe;
      store_vector(safe_ + i, safe), store_vector(r_ + i, r), store_vector(shift_ + i, -m.mean * r);
      store_vector(h_shift_ + i, -m.mean_h);
      store_vector(slope_ + i, centred ? slope : slope * r * r);
    }
    return all_set(all_safe);
  }

  // Gives each head the sum over its line, added pairwise.
  __attribute__((noinline)) void pool(V* sums) const {
    const int64_t heads = grid_.heads;
    for (V *line = sums, *end = sums + count_; line < end; line += heads) {
      for (int64_t n = heads; n > 1; n = (n + 1) / 2) {
        for (int64_t i = 0; i < n / 2; ++i) line[i] += line[i + (n + 1) / 2];
      }
      const V total = line[0];
      for (int64_t i = 1; i < heads; ++i) line[i] = total;
    }
  }

  __attribute__((noinline)) void write_each(void (Batch::*write)(const Grid<Real>&, int64_t)
                                                const) {
    const int64_t group = tile_.whole_projection ? grid_.heads : 1;
    for (int64_t i = 0; i < count_; i += group) {
      const Grid<Real> heads{grid_.at(i / grid_.heads, i % grid_.heads), 1, group, {}, grid_.head};
      safe_[i] ? (this->*write)(heads, i) : Group<Format, AnyVariant, Backward>::run(tile_, heads);
    }
  }

  // `part` is the batch, or its heads from the `first` on.
  template <class Variant>
  void write(const Grid<Real>& part, int64_t first) const {
    if (tile_.pairs) write<Variant, true>(part, first);
    if (2 * tile_.pairs < tile_.dim) write<typename Variant::Unrotated, false>(part, first);
  }

  template <class Variant, bool Rotated>
  __attribute__((noinline)) void write(const Grid<Real>& grid, int64_t first) const {
    const Variant variant(tile_.variant);
    const Strides step{grid.head.x, grid.head.dy, grid.head.out};
    const int64_t ahead = Backward ? tile_.dy_ahead : tile_.x_ahead, distance = tile_.to_gradient;
    const Target target = tile_.target;
    const bool own_tables = !grid.shares_tables();
    char waiting[kMostBatchHeads][kCacheLine];
    const auto put = [&](auto chunk, Rows<Real> rows, int64_t i, int64_t end) QKNORM_LAMBDA {
      auto input = prefetcher<Variant>(chunk, grid, Backward ? rows.dy : rows.x,
                                       Backward ? step.dy : step.x, ahead);
      ChunkMaths maths(Format{}, variant, chunk, rows);
      i += first, end += first;
      while (true) {
        const Statistics<Real> s{r_[i], shift_[i], h_shift_[i], slope_[i], 0, 0};
        input.next();
        chunk.template write<Format, Backward>(
            rows.out, maths.template result<Backward, false>(rows, s), target, waiting[i]);
        if (Variant::kDim || ++i == end) break;
        rows = rows + step;
        if (!own_tables) continue;
        if (Backward && (grid.head.weight | grid.head.bias)) maths.add_gradients(rows, distance);
        maths.next_tables(rows, grid.head);
      }
      if (Backward) maths.add_gradients(rows, distance);
    };
    sweep<Variant, Rotated>(tile_.channels(variant), grid, put);
  }

  // For a chunk's share of the rows that lie `ahead` of these. Going backward, each pass asks for
  // one of the two inputs, which keeps the memory busy throughout.
  template <class Variant, class Chunk>
  QKNORM_INLINE auto prefetcher(Chunk chunk, const Grid<Real>& grid, const char* row, int64_t step,
                                int64_t ahead) const {
    constexpr int64_t bytes = Chunk::P::kSize * Format::kItemSize;
    // Heads that lie side by side are prefetched in the order of memory, not that of the sweep.
    const bool in_order = !Variant::kDim && step == tile_.dim * Format::kItemSize;
    const int64_t share = chunk.slot * Format::kItemSize * (in_order ? grid.heads : 1);
    return Prefetcher<bytes>(row, ahead + share, in_order ? bytes : step);
  }

  // Calls visit(chunk, rows, begin, end) for each chunk of each run of heads. A size that is
  // compiled in has nothing to work out, so there each head is a run, and is taken whole.
  template <class Variant, bool Rotated, class Visit>
  static QKNORM_INLINE void sweep(Channels channels, const Grid<Real>& grid, Visit visit) {
    if constexpr (Variant::kDim != 0) {
      grid.each_run(1, [&](const auto&... run) QKNORM_LAMBDA {
        Channels::walk_unrolled<Real, Variant::kDim>([&](auto chunk)
                                                         QKNORM_LAMBDA { visit(chunk, run...); });
      });
    } else {
      const auto across = [&](auto chunk) QKNORM_LAMBDA {
        grid.each_run(grid.heads, [&](const auto&... run) QKNORM_LAMBDA { visit(chunk, run...); });
      };
      if constexpr (Rotated) channels.walk_rotated<Real>(across);
      if constexpr (!Rotated) channels.walk_rest<Real>(across);
    }
  }

  const Tile<Real>& tile_;
  const Grid<Real>& grid_;
  const int64_t count_;
  Terms<V[kMostBatchHeads]> sums_;
  alignas(kVectorBytes) Real r_[kMostBatchHeads], shift_[kMostBatchHeads],
      h_shift_[kMostBatchHeads], slope_[kMostBatchHeads];
  std::decay_t<decltype(Mask{}[0])> safe_[kMostBatchHeads];
};

}  // namespace
}  // namespace qknorm
