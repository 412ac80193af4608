#include "scratch.h"

#include <algorithm>
#include <new>
#include <utility>

#include "sizes.h"

namespace qknorm {
namespace {

// Hands out offsets, each on a cache line of its own.
class Offsets {
 public:
  int64_t take(double rows, int64_t row_length, int item_size) {
    // Sizes are taken in floating point: a broadcast input can claim more than any memory holds.
    const double bytes = rows * row_length * item_size;
    if (size_ + bytes > 0x1p46) throw std::bad_alloc();
    return std::exchange(size_, size_ + round_up(int64_t(bytes), kCacheLine));
  }
  int64_t size() const { return size_; }

 private:
  int64_t size_ = 0;
};

int64_t rows_of(const Array& parameter) { return parameter.present ? parameter.shape[0] : 0; }

}  // namespace

Scratch lay_out_scratch(const Plan& plan) {
  Offsets offsets;
  const int real = plan.dtype == DType::f64 ? 8 : 4, recent = plan.call.backward ? real : 0;
  const auto table = [&](int64_t rows, int item_size) {
    return offsets.take(rows, plan.slots, item_size);
  };
  Scratch scratch;
  scratch.share = offsets.take(1, kCacheLine, 1);
  int64_t token_bytes = 0, staged_bytes = 0;
  for (int which : {0, 1, 2}) {
    const Side& side = plan.call.sides[which];
    const int64_t weights = std::max<int64_t>(side.x.present, rows_of(side.weight));
    const int64_t biases = std::max<int64_t>(side.x.present, rows_of(side.bias));
    scratch.sides[which] = {table(weights, real), table(biases, real), table(weights, recent),
                            table(biases, recent), table(side.x.present, real)};
    token_bytes = std::max(token_bytes, heads_of(side) * dim_of(side) * side.x.item_size);
    if (const Stores stores = plan.stores[which]; stores >= Stores::staged) {
      const int64_t heads = plan.batches[which].lines * plan.batches[which].heads;
      const int item_size = stores == Stores::rounded ? 4 : side.x.item_size;
      staged_bytes = std::max(staged_bytes, heads * dim_of(side) * item_size);
    }
  }
  scratch.angles = table(plan.call.settings.rotary_dim ? plan.run * plan.angle_heads : 0, real);
  scratch.second_angles = table(plan.full_table ? plan.run * plan.angle_heads : 0, real);
  for (int64_t* row : {&scratch.row, &scratch.axes}) *row = table(1, real);
  scratch.angle_parts = table(plan.frequencies.exact ? kCoarseRows + kFinePositions : 0, real);
  scratch.staging = offsets.take(1, staged_bytes + 2 * kCacheLine, 1) + kCacheLine;  // see float8.h
  // Most calls never touch these, and so never pay for their pages.
  for (int64_t* token : {&scratch.x, &scratch.dy, &scratch.out, &scratch.rescaled}) {
    *token = offsets.take(1, token_bytes, 1);
  }
  scratch.size = offsets.size();
  return scratch;
}

GradientSums lay_out_sums(const Plan& plan) {
  Offsets offsets;
  GradientSums sums;
  for (int which : {0, 1, 2}) {
    const Side& side = plan.call.sides[which];
    sums.sides[which] = {offsets.take(rows_of(side.dweight), plan.slots, sizeof(double)),
                         offsets.take(rows_of(side.dbias), plan.slots, sizeof(double))};
  }
  sums.size = offsets.size();
  return sums;
}

}  // namespace qknorm
