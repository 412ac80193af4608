// The heads that one call of the inner loops works on: some tokens of one side.
#pragma once

#include "channels.h"
#include "variants.h"

namespace qknorm {
namespace {

// From one head to another.
struct Strides {
  int64_t x = 0, dy = 0, out = 0;            // in bytes
  int64_t weight = 0, bias = 0, angles = 0;  // in slots; 0 where the two share one

  QKNORM_INLINE Strides operator*(int64_t n) const {
    return {x * n, dy * n, out * n, weight * n, bias * n, angles * n};
  }
};

// One head's rows. Tables are in the order of Chunk::slot.
template <class Real>
struct Rows {
  const char *x, *dy;
  char* out;
  Real *weight, *bias;
  const Real* angles;

  QKNORM_INLINE Rows operator+(const Strides& s) const {
    return {x + s.x, dy + s.dy, out + s.out, weight + s.weight, bias + s.bias, angles + s.angles};
  }
};

// Lines of evenly spaced heads. A line is a token's heads, or some tokens of one head.
template <class Real>
struct Grid {
  Rows<Real> first{};
  int64_t lines = 0, heads = 0;  // the second is of each line
  Strides line{}, head{};

  QKNORM_INLINE Rows<Real> at(int64_t l, int64_t h) const { return first + line * l + head * h; }

  // Whether a line's heads have the same weight, bias and angles.
  QKNORM_INLINE bool shares_tables() const { return !(head.weight | head.bias | head.angles); }

  // Calls visit(rows, begin, end) for each `run` heads, which is 1 or a whole line. The two numbers
  // count the grid's heads, and `rows` is of the first.
  template <class Visit>
  QKNORM_INLINE void each_run(int64_t run, Visit visit) const {
    Rows<Real> start = first;
    for (int64_t i = 0, end = lines * heads; i < end; start = start + line) {
      Rows<Real> rows = start;
      const int64_t line_end = i + heads;
      do {
        visit(rows, i, i + run);
        rows = rows + head;
      } while ((i += run) < line_end);
    }
  }
};

template <class Real>
struct Tile {
  AnyVariant variant;
  int64_t dim = 0, pairs = 0;
  Grid<Real> grid{};
  bool whole_projection = false;  // a line's heads are normalised together, not each alone
  int64_t batch_lines = 0, batch_heads = 0;
  double eps = 0, inverse_count = 0;
  int64_t x_ahead = 0, dy_ahead = 0;  // how far on the rows to prefetch lie, in bytes
  // From a weight or bias to the sum of its gradient, in slots. That is kept whether or not it is
  // wanted, which costs less than asking.
  int64_t to_gradient = 0;
  const Real* live = nullptr;  // 1 in the lanes that hold a channel, and 0 in the padding
  char* rescaled = nullptr;
  char* staging = nullptr;  // only for staged and rounded stores
  Target target = kCache;
  bool is_large = false;
  const Side* side = nullptr;

  template <class Variant>
  QKNORM_INLINE Channels channels(Variant known) const {
    return {dim, pairs, known.is(kInterleaved)};
  }
};

}  // namespace
}  // namespace qknorm
