// A tile's groups, a batch at a time: measure each, take all their roots at once, write each.
//
// Adding up a vector's lanes, the root and the division are a long wait for one head. With a group
// in each lane, a batch waits once. A group's result does not depend on the lane that it gets.
#pragma once

#include "overflow.h"

namespace qknorm {
namespace {

// As many groups as have lanes, and stay in the first-level cache from one pass to the next.
template <class Format, bool Backward>
constexpr int batch_size(int64_t channels) {
  constexpr int64_t bytes = 8 << 10, lanes = kLanes<typename Format::Real>;
  const int64_t fit = 1 + (bytes / Format::kItemSize / (1 + Backward) - 1) / channels;
  return int(fit < lanes ? fit : lanes);
}

template <class Format, class Variant, bool Backward>
class Batches {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using OneGroup = Group<Format, Variant, Backward>;
  static constexpr int kMost =
      batch_size<Format, Backward>(Variant::kShort ? Variant::kFixedDim : 1);

 public:
  static void run(const Tile<Real>& __restrict tile) {
    const Variant variant(tile.variant);
    const bool centred = variant.form & kCentred, no_norm = variant.form & kNoNorm;
    const int size = Variant::kShort ? kMost : tile.batch;
    typename OneGroup::Rotated rotated[kMost];
    Cursor<Real> cursor(tile);
    for (int64_t start = 0, end = tile.lines * tile.groups_per_line; start < end; start += size) {
      const int count = int(end - start < size ? end - start : size);
      const auto m =
          Moments<V>::of(no_norm ? Terms<V>{} : means(tile, cursor, count, rotated), centred);
      const V mean_square = no_norm ? splat(Real(1)) : m.variance + Real(tile.eps);
      const V r = 1 / square_root(mean_square), mean_hn = m.covariance * r;
      auto safe = in_range<Real>(mean_square);
      // The variance is a difference, which cancels when the mean is large beside the spread.
      if (centred) safe &= ~(m.mean * m.mean > m.variance);

      const auto write_each = [&](bool stream) QKNORM_LAMBDA {
#pragma GCC unroll 1
        for (int i = 0; i < count; ++i) {
          const OneGroup group(tile, cursor.take(), rotated[i]);
          if (safe[i]) group.write({m.mean[i], r[i], m.mean_h[i], mean_hn[i], r[i]}, stream);
        }
      };
      if constexpr (kIsGeneral<Variant>) {
        write_each(tile.stream);
      } else {
        tile.stream ? write_each(true) : write_each(false);  // so that no store has to ask
      }
      if (__builtin_expect(all_set(safe), 1)) continue;
      for (int i = 0; i < count; ++i) {
        if (!safe[i]) run_with_rescaling<Format, Backward>(tile, start + i);
      }
    }
  }

 private:
  // Lane i is for the i-th group from `cursor` on.
  static QKNORM_INLINE Terms<V> means(const Tile<Real>& tile, Cursor<Real> cursor, int count,
                                      typename OneGroup::Rotated* rotated) {
    if constexpr (Variant::kShort) {
      V v[kMost], vv[kMost], h[kMost], hv[kMost];
#pragma GCC unroll 1
      for (int i = 0; i < count; ++i) {
        const Sums<Real> sums = OneGroup(tile, cursor.take(), rotated[i]).sums();
        v[i] = sums.v.vector(), vv[i] = sums.vv.vector();
        h[i] = sums.h.vector(), hv[i] = sums.hv.vector();
      }
      for (int i = count; i < kMost; ++i) v[i] = vv[i] = h[i] = hv[i] = V{};
      constexpr Real share = Real(1) / Variant::kFixedDim;
      return {sum_each<kMost>(v) * share, sum_each<kMost>(vv) * share, sum_each<kMost>(h) * share,
              sum_each<kMost>(hv) * share};
    } else {
      Terms<V> all{};
      for (int i = 0; i < count; ++i) {
        const OneGroup group(tile, cursor.take(), rotated[i]);
        const Terms<double> one = group.means(group.sums());
        all = {with_lane(all.v, i, Real(one.v)), with_lane(all.vv, i, Real(one.vv)),
               with_lane(all.h, i, Real(one.h)), with_lane(all.hv, i, Real(one.hv))};
      }
      return all;
    }
  }
};

template <class Real>
using TileFunction = void (*)(const Tile<Real>&);

// The code for the first of the variants that fits.
template <class Format, bool Backward, class... Variants>
TileFunction<typename Format::Real> tile_function(const AnyVariant& any, List<Variants...>) {
  auto found = &Batches<Format, AnyVariant, Backward>::run;
  (void)((fits<Variants>(any) && (found = &Batches<Format, Variants, Backward>::run)) || ...);
  return found;
}

}  // namespace
}  // namespace qknorm
