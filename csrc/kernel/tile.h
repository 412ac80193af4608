// The heads that one call of the inner loops works on: some tokens of the queries or of the keys.
#pragma once

#include "variants.h"
#include "vector.h"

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

// One head's rows. Tables are in the order of Chunk::slot. Gradients are summed whether or not they
// are wanted, which costs less than asking.
template <class Real>
struct Rows {
  const char *x, *dy;
  char* out;
  const Real *weight, *bias;
  Real *dweight, *dbias;
  const Real* angles;
  const Real* live;           // 1 in the lanes that hold a channel, and 0 in the padding
  int64_t x_ahead, dy_ahead;  // how far on the rows to prefetch lie, in bytes

  QKNORM_INLINE Rows operator+(const Strides& s) const {
    return {x + s.x,           dy + s.dy,         out + s.out,
            weight + s.weight, bias + s.bias,     dweight + s.weight,
            dbias + s.bias,    angles + s.angles, live,
            x_ahead,           dy_ahead};
  }
};

// A group is the heads that are normalised together: one, or all of a token's. A tile is a grid of
// groups, which are taken line by line.
template <class Real>
struct Tile {
  AnyVariant variant;
  Rows<Real> first{};
  int64_t lines = 0, groups_per_line = 0, heads_per_group = 0;
  Strides line{}, group{}, head{};
  int batch = 0;  // how many groups are measured before they are written
  double eps = 0, inverse_count = 0;
  char* rescaled = nullptr;
  bool stream = false;
};

// Goes through a tile's groups.
template <class Real>
class Cursor {
 public:
  QKNORM_INLINE explicit Cursor(const Tile<Real>& tile)
      : tile_(tile), rows_(tile.first), left_(tile.groups_per_line) {}

  QKNORM_INLINE Rows<Real> take() {
    const Rows<Real> taken = rows_;
    if (--left_ > 0) {
      rows_ = rows_ + tile_.group;
    } else {
      left_ = tile_.groups_per_line;
      rows_ = rows_ + tile_.group * (1 - left_) + tile_.line;
    }
    return taken;
  }

 private:
  const Tile<Real>& tile_;
  Rows<Real> rows_;
  int64_t left_;
};

}  // namespace
}  // namespace qknorm
