// The cosines and sines of one position, as exact as float64 angles give them.
//
// They depend on the position alone, so a key has the same bits in a prefill and in a decode step.
#pragma once

#include "../runtime/plan.h"
#include "memory.h"

namespace qknorm {
namespace {

// The angle as a fraction of a turn, in fixed point.
QKNORM_INLINE Words phase(const Frequencies& f, int64_t pair, std::int32_t position, float) {
  const Floats fine = load_vector<Floats>(f.remainder + pair) * float(position);
  return load_vector<Words>(f.coarse + pair) * std::uint32_t(position) +
         (Words) __builtin_convertvector(fine, Vec<std::int32_t>);
}

QKNORM_INLINE auto phase(const Frequencies& f, int64_t pair, std::int32_t position, double) {
  return load_vector<Vec<std::uint64_t>>(f.exact + pair) * std::uint64_t(int64_t(position));
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// 1/Power! - x²/(Power + 2)! + ..., far enough for Real on |x| <= pi/4.
template <class Real, int Power>
QKNORM_INLINE Vec<Real> series(Vec<Real> square) {
  constexpr Real term = (Power / 2 % 2 ? -1 : 1) / factorial(Power);
  if constexpr (Power >= (sizeof(Real) == 4 ? 8 : 16)) {
    return splat(term);
  } else {
    return mul_add(series<Real, Power + 2>(square), square, splat(term));
  }
}

template <class Real, class Phase>
QKNORM_INLINE void cos_sin(Phase turns, Vec<Real>& cos, Vec<Real>& sin) {
  using Bits = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;
  using Signed = Vec<std::make_signed_t<Bits>>;
  constexpr Bits half_turn = Bits(1) << (8 * sizeof(Bits) - 1);
  // Split into the nearest quarter turn, the top two bits of `quarter`, and a small angle x.
  const Phase quarter = turns + half_turn / 4;
  const Vec<Real> x = __builtin_convertvector((Signed)(turns << 2), Vec<Real>) *
                      Real(3.14159265358979323846 / 4 / half_turn);
  const Vec<Real> c = series<Real, 0>(x * x), s = x * series<Real, 1>(x * x);
  const auto swap = (Signed)(quarter << 1) < 0;
  cos = (Vec<Real>)((Phase)(swap ? s : c) ^ ((quarter + half_turn / 2) & half_turn));
  sin = (Vec<Real>)((Phase)(swap ? c : s) ^ (quarter & half_turn));
}

// Cosines in `a` and sines in `b`, for the channel pairs from `pair` on.
template <class Real, bool Full>
QKNORM_INLINE Pair<Real, Full> angles_at(const Frequencies& f, int64_t pair,
                                         std::int32_t position) {
  Pair<Real, Full> angles;
  if constexpr (Full) {
    cos_sin<Real>(phase(f, pair, position, Real()), angles.a.lo, angles.b.lo);
    cos_sin<Real>(phase(f, pair + kLanes<Real>, position, Real()), angles.a.hi, angles.b.hi);
  } else {
    cos_sin<Real>(phase(f, pair, position, Real()), angles.a, angles.b);
  }
  return angles;
}

}  // namespace
}  // namespace qknorm
