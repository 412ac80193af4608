// The maths of one head, forward and backward. Each direction makes two passes: one for the head's
// sums, and one to write the result. The second reads the first-level cache.
//
//   u = x, or rope(x) when the norm comes after RoPE
//   n = (u - mean) * r          mean is 0 for RMSNorm; r = 1 / sqrt(mean((u - mean)²) + eps)
//   y = n * w + b               w and b already hold the query scale
//   out = rope(y), or y when the norm comes after RoPE
//
// Going backward, g is the gradient of y, and h = g * w that of n.
#pragma once

#include "channels.h"
#include "tile.h"

namespace qknorm {
namespace {

// A sum kept in vector lanes. Moving it to `total` now and then keeps the error independent of
// the number of terms. Both start at -0, since adding to that needs no instruction.
template <class Real>
struct RunningSum {
  Pair<Real> lanes = Pair<Real>::all(-0.0);
  double total = -0.0;

  QKNORM_INLINE void add(Pair<Real> x) { lanes.a = lanes.a + (x.a + x.b); }
  QKNORM_INLINE void add(Pair<Real> x, Pair<Real> y) {
    lanes.a = mul_add(x.b, y.b, mul_add(x.a, y.a, lanes.a));
  }
  // With twice the registers, for a loop that has nothing else to do while it waits for a sum.
  QKNORM_INLINE void add_wide(Pair<Real> x, Pair<Real> y) { lanes = mul_add(x, y, lanes); }

  QKNORM_INLINE Vec<Real> vector() const {
    return (lanes.a.lo + lanes.a.hi) + (lanes.b.lo + lanes.b.hi);
  }
  QKNORM_INLINE void flush() { total += sum_lanes(vector()), lanes = Pair<Real>::all(-0.0); }
};

// With v = u - centre.
template <class Value>
struct Terms {
  Value v, vv, h, hv;
};

template <class Real>
using Sums = Terms<RunningSum<Real>>;

template <class Real>
QKNORM_INLINE void flush(Sums<Real>& sums, bool backward, bool centred) {
  sums.vv.flush();
  if (centred) sums.v.flush();
  if (backward) sums.hv.flush();
  if (backward && centred) sums.h.flush();
}

template <class Real>
struct Statistics {
  Real mean = 0, r = 1;
  Real mean_h = 0, mean_hn = 0;
  Real gain = 1;       // r of the head as it came, which differs from `r` when it was rescaled
  Real mean_rest = 0;  // what rounding took from `mean`
};

template <class Format, class Variant>
class Head {
  using Real = typename Format::Real;
  using P = Pair<Real>;
  static constexpr bool kShort = Variant::kShort;

 public:
  // Whichever of u and g the first pass had to rotate, for the second.
  struct Rotated {
    Vec<Real> vectors[kShort ? Variant::kFixedDim / kLanes<Real> : 1];
  };

  QKNORM_INLINE Head(Variant variant, Rows<Real> rows, Rotated& rotated)
      : variant_(variant), rows_(rows), rotated_(rotated) {}

  template <bool Backward, bool Recentred>
  QKNORM_INLINE void add_sums(Real centre, Sums<Real>& sums) const {
    constexpr bool wide = !Backward && !kShort && !kIsGeneral<Variant>;
    walk([&](auto chunk) QKNORM_LAMBDA {
      constexpr int64_t slots_per_flush = (wide ? 32 : 16) * P::kSize;
      if (__builtin_expect(chunk.slot > 0 && (chunk.slot & (slots_per_flush - 1)) == 0, 0)) {
        flush(sums, Backward, is(kCentred));
      }
      P v = load_u(chunk);
      if (kShort && is(kAfterRope)) v.put(rotated(chunk));
      if (Recentred && is(kCentred)) {
        v = mul_add(P::all(-centre), P::at(rows_.live + chunk.slot), v);
      }
      wide ? sums.vv.add_wide(v, v) : sums.vv.add(v, v);
      if (is(kCentred)) sums.v.add(v);
      if constexpr (Backward) {
        const P g = load_g(chunk), w = P::at(rows_.weight + chunk.slot);
        if (kShort && !is(kAfterRope)) g.put(rotated(chunk));
        sums.hv.add(g * v, w);
        if (is(kCentred)) sums.h.add(g, w);
      }
    });
  }

  QKNORM_INLINE void forward(const Statistics<Real> s, bool stream) const {
    RowWriter<Format> write(rows_.out, stream);
    walk([&](auto chunk) QKNORM_LAMBDA {
      chunk.template prefetch<Format>(std::uintptr_t(rows_.x) + rows_.x_ahead);
      const P u = recall_u(chunk), w = P::at(rows_.weight + chunk.slot);
      if (kShort && !is(kCentred)) {
        // With r last, the rotation fills the wait for the square root.
        return write(chunk, rope<false>(u * w, chunk, !is(kAfterRope)) * P::all(s.r));
      }
      const P n = normalised(u, s);
      const P y = is(kCentred) ? mul_add(n, w, P::at(rows_.bias + chunk.slot)) : n * w;
      write(chunk, rope<false>(y, chunk, !is(kAfterRope)));
    });
  }

  // du = r * (h - mean(h) - n * mean(h * n))
  QKNORM_INLINE void backward(const Statistics<Real> s, bool stream) const {
    RowWriter<Format> write(rows_.out, stream);
    walk([&](auto chunk) QKNORM_LAMBDA {
      const auto add_to = [&](Real* sum, P x, P y) QKNORM_LAMBDA {
        mul_add(x, y, P::at(sum + chunk.slot)).put(sum + chunk.slot);
      };
      chunk.template prefetch<Format>(std::uintptr_t(rows_.dy) + rows_.dy_ahead);
      const P g = recall_g(chunk), w = P::at(rows_.weight + chunk.slot);
      if (is(kNoNorm)) return write(chunk, g * w);
      chunk.template prefetch<Format>(std::uintptr_t(rows_.x) + rows_.x_ahead);
      const P u = recall_u(chunk);
      P du;
      if (!kIsGeneral<Variant> && !is(kCentred)) {
        // The same, with r moved into the other factors to save a product.
        const P gr = g * P::all(s.r);
        add_to(rows_.dweight, gr, u);
        du = mul_add(u, P::all(-s.mean_hn * s.r * s.r), gr * w);
      } else {
        const P n = normalised(u, s), h = is(kCentred) ? mul_add(g, w, P::all(-s.mean_h)) : g * w;
        add_to(rows_.dweight, g, n);
        if (is(kCentred)) add_to(rows_.dbias, g, P::all(1));
        du = mul_add(n, P::all(-s.mean_hn), h) * P::all(s.gain);
      }
      write(chunk, rope<true>(du, chunk, is(kAfterRope)));
    });
  }

 private:
  QKNORM_INLINE bool is(Form form) const { return variant_.form & form; }

  template <class Visit>
  QKNORM_INLINE void walk(Visit visit) const {
    const Channels channels{variant_.dim, variant_.pairs, is(kInterleaved)};
    channels.walk<Real, Variant::kFixedDim>(visit);
  }

  template <bool Transposed, class Chunk>
  QKNORM_INLINE P rope(P x, Chunk chunk, bool wanted) const {
    return Chunk::kRotates && wanted ? turn<Transposed>(x, P::at(rows_.angles + chunk.slot)) : x;
  }

  template <class Chunk>
  QKNORM_INLINE P load_u(Chunk chunk) const {
    return rope<false>(chunk.template load<Format>(rows_.x), chunk, is(kAfterRope));
  }

  template <class Chunk>
  QKNORM_INLINE P load_g(Chunk chunk) const {
    return rope<true>(chunk.template load<Format>(rows_.dy), chunk, !is(kAfterRope));
  }

  template <class Chunk>
  QKNORM_INLINE Vec<Real>* rotated(Chunk chunk) const {
    return rotated_.vectors + chunk.slot / kLanes<Real>;
  }

  template <class Chunk>
  QKNORM_INLINE P recall_u(Chunk chunk) const {
    return kShort && is(kAfterRope) ? P::at(rotated(chunk)) : load_u(chunk);
  }

  template <class Chunk>
  QKNORM_INLINE P recall_g(Chunk chunk) const {
    return kShort && !is(kAfterRope) ? P::at(rotated(chunk)) : load_g(chunk);
  }

  QKNORM_INLINE P normalised(P u, const Statistics<Real>& s) const {
    if (!is(kCentred)) return u * P::all(s.r);
    // Off the slow path of overflow.h the mean is smaller than the spread, so nothing cancels in
    // this form.
    if (kShort) return mul_add(u, P::all(s.r), P::all(-s.mean * s.r));
    return mul_add(u + P::all(-s.mean), P::all(s.r), P::all(-s.mean_rest * s.r));
  }

  const Variant variant_;
  const Rows<Real> rows_;
  Rotated& rotated_;
};

}  // namespace
}  // namespace qknorm
