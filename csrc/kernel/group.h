// A group is the heads that are normalised together: one, or all of a token's. This takes one
// group, head by head, with its sums in float64.
//
// It is the careful way: for a group that is too long for a batch, whose squares leave the range,
// or whose variance cancels.
#pragma once

#include <cfloat>
#include <initializer_list>

#include "head.h"

namespace qknorm {
namespace {

template <class Format, class Variant, bool Backward>
class Group {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  // Sums leave the vector lanes this often, so that their error does not grow with the length.
  static constexpr int kChunksPerFlush = 32;

 public:
  __attribute__((noinline)) static void run(const Tile<Real>& tile, const Grid<Real>& heads) {
    Group group(tile, heads);
    group.write(group.statistics());
  }

 private:
  QKNORM_INLINE Group(const Tile<Real>& tile, const Grid<Real>& heads)
      : tile_(tile), variant_(tile.variant), heads_(heads) {}

  QKNORM_INLINE Statistics<Real> statistics() {
    if (variant_.is(kNoNorm)) return {};
    Moments<double> m = moments(0);
    double gain = 1 / __builtin_sqrt(m.variance + tile_.eps), r = gain;
    if (!is_safe<Real>(m, m.variance + tile_.eps)) {
      double scale = 1;
      m = recentred(m);
      if (!is_safe<Real>(Moments<double>{}, m.variance + tile_.eps)) {
        scale = rescale();
        m = recentred(moments(0));
      }
      const double spread = __builtin_sqrt(m.variance < 0 ? 0 : m.variance);
      const double floor = __builtin_sqrt(tile_.eps);
      const double largest = sizeof(Real) == 4 ? FLT_MAX : DBL_MAX;
      gain = 1 / __builtin_hypot(spread / scale, floor);
      r = 1 / __builtin_hypot(spread, floor * scale);
      if (r > largest && floor > 0) r = largest;
    }
    const double rest = m.mean - Real(m.mean);  // what rounding takes from the mean
    return {Real(r),    Real(-rest * r), Real(-m.mean_h), Real(-m.covariance * r),
            Real(gain), Real(m.mean)};
  }

  // A second round finds the mean to the last digit, and a third the spread around it.
  QKNORM_INLINE Moments<double> recentred(Moments<double> m) const {
    for (int round = 0; round < 2 * variant_.is(kCentred); ++round) m = moments(Real(m.mean));
    return m;
  }

  __attribute__((noinline)) Moments<double> moments(Real centre) const {
    const bool centred = variant_.is(kCentred);
    Terms<double> totals{};
    Terms<V> lanes{};
    int chunks = 0;
    const auto flush = [&]() QKNORM_LAMBDA {
      totals.vv += sum_lanes(lanes.vv);
      if (centred) totals.v += sum_lanes(lanes.v);
      if (Backward) totals.hv += sum_lanes(lanes.hv);
      if (Backward && centred) totals.h += sum_lanes(lanes.h);
      lanes = Terms<V>{}, chunks = 0;
    };
    each([&](auto chunk, const Rows<Real>& rows) QKNORM_LAMBDA {
      const ChunkMaths maths(Format{}, variant_, chunk, rows);
      auto v = maths.u(rows.x);
      if (centred) v = mul_add(v.all(-centre), chunk.at(tile_.live), v);
      const Terms<V> t = maths.terms(v, Backward ? maths.g(rows.dy) : v);
      lanes = {lanes.v + t.v, lanes.vv + t.vv, lanes.h + t.h, lanes.hv + t.hv};
      if (__builtin_expect(++chunks == kChunksPerFlush, 0)) flush();
    });
    flush();
    const double share = tile_.inverse_count;
    auto m = Moments<double>::of(
        {totals.v * share, totals.vv * share, totals.h * share, totals.hv * share}, centred);
    m.mean += centre;
    return m;
  }

  // From here on, reads a copy of the input times the power of two that brings its peak near 1.
  __attribute__((noinline, cold)) double rescale() {
    const Channels flat{tile_.dim, 0, false};
    double peak = 0;
    for (int64_t h = 0; h < heads_.heads; ++h) {
      flat.walk<Real>([&](auto chunk) {
        alignas(kVectorBytes) Real lanes[decltype(chunk)::P::kSize];
        chunk.template load<Format>(heads_.at(0, h).x).put(lanes);
        for (Real lane : lanes) {  // not with fmax, whose reduction crashes gcc 12 on Arm
          if (__builtin_fabs(lane) > peak) peak = __builtin_fabs(lane);
        }
      });
    }
    if (peak == 0 || peak > DBL_MAX) return 1;
    const double limit = sizeof(Real) == 4 ? 0x1p110 : 0x1p1000;
    const double wanted = __builtin_ldexp(1.0, -__builtin_ilogb(peak));
    const double scale = __builtin_fmax(1 / limit, __builtin_fmin(limit, wanted));
    const int64_t stride = tile_.dim * Format::kItemSize;
    for (int64_t h = 0; h < heads_.heads; ++h) {
      flat.walk<Real>([&](auto chunk) {
        const auto x = chunk.template load<Format>(heads_.at(0, h).x);
        chunk.template store<Format>(tile_.rescaled + h * stride, x * x.all(Real(scale)));
      });
    }
    heads_.first.x = tile_.rescaled, heads_.head.x = stride;
    return scale;
  }

  QKNORM_INLINE void write(const Statistics<Real> s) const {
    const int64_t x_ahead = tile_.x_ahead, dy_ahead = tile_.dy_ahead, distance = tile_.to_gradient;
    const Target target = tile_.target;
    char waiting[kCacheLine] = {};
    each([&](auto chunk, const Rows<Real>& rows) QKNORM_LAMBDA {
      ChunkMaths maths(Format{}, variant_, chunk, rows);
      using Ahead = Prefetcher<decltype(chunk)::P::kSize * Format::kItemSize>;
      Ahead(rows.x, x_ahead + chunk.slot * Format::kItemSize).next();
      if (Backward) Ahead(rows.dy, dy_ahead + chunk.slot * Format::kItemSize).next();
      chunk.template write<Format, Backward>(
          rows.out, maths.template result<Backward, true>(rows, s), target, waiting);
      if (Backward) maths.add_gradients(rows, distance);
    });
  }

  template <class Visit>
  QKNORM_INLINE void each(Visit visit) const {
    const Channels channels = tile_.channels(variant_);
    for (int64_t h = 0; h < heads_.heads; ++h) {
      const Rows<Real> rows = heads_.at(0, h);
      channels.walk<Real>([&](auto chunk) QKNORM_LAMBDA { visit(chunk, rows); });
    }
  }

  const Tile<Real>& tile_;
  const Variant variant_;
  Grid<Real> heads_;
};

}  // namespace
}  // namespace qknorm
