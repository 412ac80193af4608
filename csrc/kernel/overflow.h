// The slow way, for a group whose squares leave the range or whose variance cancels.
#pragma once

#include <cfloat>
#include <initializer_list>

#include "group.h"

namespace qknorm {
namespace {

// Points `group` at a copy of its input times the power of two that brings its peak near 1.
template <class Format, class AnyGroup, class Real>
double rescale(const Tile<Real>& tile, AnyGroup& group) {
  const Channels channels{tile.variant.dim, 0, false};
  alignas(kVectorBytes) Real lanes[Pair<Real>::kSize];
  double peak = 0;
  for (int64_t i = 0; i < group.heads(); ++i) {
    channels.walk<Real>([&](auto chunk) {
      chunk.template load<Format>(group.input(i)).put(lanes);
      for (Real lane : lanes) {  // not with fmax, whose reduction crashes gcc 12 on Arm
        if (__builtin_fabs(lane) > peak) peak = __builtin_fabs(lane);
      }
    });
  }
  if (peak == 0 || peak > DBL_MAX) return 1;
  const double limit = sizeof(Real) == 4 ? 0x1p110 : 0x1p1000;
  const double wanted = __builtin_ldexp(1.0, -__builtin_ilogb(peak));
  const double scale = __builtin_fmax(1 / limit, __builtin_fmin(limit, wanted));
  const int64_t stride = tile.variant.dim * Format::kItemSize;
  for (int64_t i = 0; i < group.heads(); ++i) {
    channels.walk<Real>([&](auto chunk) {
      const auto x = chunk.template load<Format>(group.input(i));
      chunk.template store<Format>(tile.rescaled + i * stride, x * Pair<Real>::all(Real(scale)));
    });
  }
  group.read_from(tile.rescaled, stride);
  return scale;
}

// `index` counts the tile's groups.
template <class Format, bool Backward, class Real>
__attribute__((noinline)) void run_with_rescaling(const Tile<Real>& tile, int64_t index) {
  using AnyGroup = Group<Format, AnyVariant, Backward>;
  const int64_t line = index / tile.groups_per_line, place = index % tile.groups_per_line;
  typename AnyGroup::Rotated nothing;
  AnyGroup group(tile, tile.first + tile.line * line + tile.group * place, nothing);
  Moments<double> m{};
  double scale = 1;
  for (bool scaled : {false, true}) {
    if (scaled) scale = rescale<Format>(tile, group);
    m.mean = 0;
    // The second round finds the mean to the last digit, and the third the spread around it.
    for (int round = 0; round < (group.is(kCentred) ? 3 : 1); ++round) {
      const Real centre = Real(m.mean);
      m = Moments<double>::of(group.means(group.template sums<true>(centre)), group.is(kCentred));
      m.mean += centre;
    }
    if (in_range<Real>(m.variance + tile.eps)) break;
  }
  const double spread = __builtin_sqrt(m.variance < 0 ? 0 : m.variance);
  const double floor = __builtin_sqrt(tile.eps), largest = sizeof(Real) == 4 ? FLT_MAX : DBL_MAX;
  const double gain = 1 / __builtin_hypot(spread / scale, floor);
  double r = 1 / __builtin_hypot(spread, floor * scale);
  if (r > largest && floor > 0) r = largest;
  group.write({Real(m.mean), Real(r), Real(m.mean_h), Real(m.covariance * r), Real(gain),
               Real(m.mean - Real(m.mean))},
              tile.stream);
}

}  // namespace
}  // namespace qknorm
