// The heads that are normalised together: their statistics, and their results.
#pragma once

#include "head.h"

namespace qknorm {
namespace {

// With a mean square inside [1 / kSafe, kSafe], no product overflows or loses digits.
template <class Real>
constexpr double kSafe = sizeof(Real) == 4 ? 0x1p44 : 0x1p400;

// `mean_square` is a number, or a vector of them.
template <class Real, class Value>
QKNORM_INLINE auto in_range(Value mean_square) {
  return (mean_square < Real(kSafe<Real>)) & (mean_square > Real(1 / kSafe<Real>));
}

// Of one group, or of one in each lane of a vector.
template <class Value>
struct Moments {
  Value mean, variance, mean_h, covariance;

  // From the means of the terms of `Sums`.
  static QKNORM_INLINE Moments of(const Terms<Value>& means, bool centred) {
    if (!centred) return {Value{}, means.vv, Value{}, means.hv};
    return {means.v, means.vv - means.v * means.v, means.h, means.hv - means.h * means.v};
  }
};

template <class Format, class Variant, bool Backward>
class Group {
  using Real = typename Format::Real;
  using OneHead = Head<Format, Variant>;

 public:
  using Rotated = typename OneHead::Rotated;

  QKNORM_INLINE Group(const Tile<Real>& tile, const Rows<Real>& rows, Rotated& rotated)
      : variant_(tile.variant), tile_(tile), head_(tile.head), rows_(rows), rotated_(rotated) {}

  QKNORM_INLINE bool is(Form form) const { return variant_.form & form; }
  QKNORM_INLINE int64_t heads() const { return is(kWholeProjection) ? tile_.heads_per_group : 1; }
  QKNORM_INLINE const char* input(int64_t head) const { return rows_.x + head * head_.x; }
  QKNORM_INLINE void read_from(const char* x, int64_t stride) { rows_.x = x, head_.x = stride; }

  template <bool Recentred = false>
  QKNORM_INLINE Sums<Real> sums(Real centre = 0) const {
    Sums<Real> sums;
    for (int64_t i = 0; i < heads(); ++i) {
      if (i > 0 && (Variant::kFixedDim == 0 || i % 4 == 0)) flush(sums, Backward, is(kCentred));
      head(i).template add_sums<Backward, Recentred>(centre, sums);
    }
    return sums;
  }

  QKNORM_INLINE Terms<double> means(Sums<Real> sums) const {
    flush(sums, Backward, is(kCentred));
    const double share = tile_.inverse_count;
    return {sums.v.total * share, sums.vv.total * share, sums.h.total * share,
            sums.hv.total * share};
  }

  QKNORM_INLINE void write(Statistics<Real> s, bool stream) const {
    for (int64_t i = 0; i < heads(); ++i) {
      if constexpr (Backward) {
        head(i).backward(s, stream);
      } else {
        head(i).forward(s, stream);
      }
    }
  }

 private:
  QKNORM_INLINE OneHead head(int64_t i) const { return {variant_, rows_ + head_ * i, rotated_}; }

  const Variant variant_;
  const Tile<Real>& tile_;
  Strides head_;
  Rows<Real> rows_;
  Rotated& rotated_;
};

}  // namespace
}  // namespace qknorm
