// The maths of a head, forward and backward. Each direction makes two passes: one
// for the head's sums, and one to write the result. The second reads the first-level cache.
//
//   u = x, or rope(x) when the norm comes after RoPE
//   n = (u - mean) * r          mean is 0 for RMSNorm; r = 1 / sqrt(mean((u - mean)²) + eps)
//   y = n * w + b               w and b already hold the query scale
//   out = rope(y), or y when the norm comes after RoPE
//
// Going backward, g is the gradient of y, and h = g * w that of n:
//
//   du = r * (h - mean(h) - n * mean(h * n))
#pragma once

#include "tile.h"

namespace qknorm {
namespace {

// What the first pass sums, with v = u - centre.
template <class Value>
struct Terms {
  Value v, vv, h, hv;
};

// Of one group, or of one in each lane of a vector.
template <class Value>
struct Moments {
  Value mean, variance, mean_h, covariance;

  static QKNORM_INLINE Moments of(const Terms<Value>& means, bool centred) {
    if (!centred) return {Value{}, means.vv, Value{}, means.hv};
    return {means.v, means.vv - means.v * means.v, means.h, means.hv - means.h * means.v};
  }
};

// With a mean square inside [1 / kSafe, kSafe], no product overflows or loses digits.
template <class Real>
constexpr double kSafe = sizeof(Real) == 4 ? 0x1p44 : 0x1p400;

// Whether the second pass can do without care. `Value` is a number, or a vector of them. The
// variance is a difference, which cancels when the mean is large beside the spread.
template <class Real, class Value>
QKNORM_INLINE auto is_safe(const Moments<Value>& m, Value mean_square) {
  return (mean_square < Real(kSafe<Real>)) & (mean_square > Real(1 / kSafe<Real>)) &
         (m.mean * m.mean <= m.variance);
}

// For the second pass: n = (u - centre) * r + shift, and du = gain * (h + h_shift + n * slope).
// Only the careful way reads `centre`, and only for it does `gain` differ from `r`.
template <class Real>
struct Statistics {
  Real r, shift, h_shift, slope, gain, centre;
};

// One chunk of a line of heads. Its weight, bias and angles stay in registers while they hold.
template <class Format, class Variant, class Chunk>
class ChunkMaths {
  using Real = typename Format::Real;
  using P = typename Chunk::P;

 public:
  QKNORM_INLINE ChunkMaths(Format, Variant variant, Chunk chunk, const Rows<Real>& rows)
      : variant_(variant), chunk_(chunk) {
    load_parameters(rows), load_angles(rows);
  }

  // Moves `rows` on to the next head, and takes those of its tables that differ.
  QKNORM_INLINE void next_tables(Rows<Real>& rows, const Strides& step) {
    if (step.weight | step.bias) {
      rows.weight += step.weight, rows.bias += step.bias;
      load_parameters(rows);
    }
    if (step.angles) rows.angles += step.angles, load_angles(rows);
  }

  QKNORM_INLINE P u(const char* x) const { return rope<false>(load(x), is(kAfterRope)); }
  QKNORM_INLINE P g(const char* dy) const { return rope<true>(load(dy), !is(kAfterRope)); }

  // The compiler drops those that a caller does not use.
  QKNORM_INLINE Terms<Vec<Real>> terms(P v, P g) const {
    const P h = g * w_;
    return {v.sum(), v.dot(v), h.sum(), h.dot(v)};
  }

  // The output. Going backward it is dx, and the terms of the other gradients are kept.
  template <bool Backward, bool Careful>
  QKNORM_INLINE P result(const Rows<Real>& rows, const Statistics<Real>& s) {
    if constexpr (Backward) return backward<Careful>(u(rows.x), g(rows.dy), s);
    return forward<Careful>(u(rows.x), s);
  }

  // The sums of those terms lie `distance` after the weight and the bias.
  QKNORM_INLINE void add_gradients(const Rows<Real>& rows, int64_t distance) const {
    Real *weight = rows.weight + distance, *bias = rows.bias + distance;
    (chunk_.at(weight) + dw_).put(weight + chunk_.slot);
    if (is(kCentred)) (chunk_.at(bias) + db_).put(bias + chunk_.slot);
  }

 private:
  QKNORM_INLINE void load_parameters(const Rows<Real>& rows) {
    w_ = chunk_.at(rows.weight), dw_ = db_ = P{};
    if (is(kCentred)) b_ = chunk_.at(rows.bias);
  }

  QKNORM_INLINE void load_angles(const Rows<Real>& rows) {
    if (!Chunk::kRotates) return;
    first_ = chunk_.at(rows.angles), second_ = chunk_.at(rows.angles + variant_.to_second);
  }

  template <bool Careful>
  QKNORM_INLINE P forward(P u, const Statistics<Real>& s) const {
    const P n = is(kNoNorm) ? u : normalised<Careful>(u, s);
    return rope<false>(is(kCentred) ? mul_add(n, w_, b_) : n * w_, !is(kAfterRope));
  }

  template <bool Careful>
  QKNORM_INLINE P backward(P u, P g, const Statistics<Real>& s) {
    if (is(kNoNorm)) return g * w_;
    P du;
    if (!Careful && !is(kCentred)) {
      // The same, with r moved into the other factors to save a product: `slope` holds r² too.
      const P gr = g * P::all(s.r);
      dw_ = mul_add(gr, u, dw_);
      du = mul_add(u, P::all(s.slope), gr * w_);
    } else {
      const P n = normalised<Careful>(u, s);
      const P h = is(kCentred) ? mul_add(g, w_, P::all(s.h_shift)) : g * w_;
      dw_ = mul_add(g, n, dw_);
      if (is(kCentred)) db_ = db_ + g;
      du = mul_add(n, P::all(s.slope), h) * P::all(Careful ? s.gain : s.r);
    }
    return rope<true>(du, is(kAfterRope));
  }

  QKNORM_INLINE bool is(Form form) const { return variant_.is(form); }
  QKNORM_INLINE P load(const char* row) const { return chunk_.template load<Format>(row); }

  template <bool Transposed>
  QKNORM_INLINE P rope(P x, bool wanted) const {
    return Chunk::kRotates && wanted ? turn<Transposed>(x, first_, second_) : x;
  }

  template <bool Careful>
  QKNORM_INLINE P normalised(P u, const Statistics<Real>& s) const {
    if (!is(kCentred)) return u * P::all(s.r);
    return mul_add(Careful ? u + P::all(-s.centre) : u, P::all(s.r), P::all(s.shift));
  }

  const Variant variant_;
  const Chunk chunk_;
  P w_, b_{}, first_{}, second_{}, dw_{}, db_{};
};

}  // namespace
}  // namespace qknorm
