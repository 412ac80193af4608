// Vector types, and the few operations that each instruction set spells its own way.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(QKNORM_AVX512) || defined(QKNORM_AVX2)
#include <immintrin.h>
#define QKNORM_X86
#elif defined(QKNORM_NEON)
#include <arm_neon.h>
#endif

#define QKNORM_INLINE inline __attribute__((always_inline))
#define QKNORM_LAMBDA __attribute__((always_inline))

// Everything under kernel/ has internal linkage, since it is compiled once per instruction set.
namespace qknorm {
namespace {

#if defined(QKNORM_AVX512)
constexpr int kVectorBytes = 64;
#elif defined(QKNORM_AVX2)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class Element, int Bytes>
struct VectorOf {
  typedef Element type __attribute__((vector_size(Bytes)));
};
template <class Element, int Bytes = kVectorBytes>
using Vec = typename VectorOf<Element, Bytes>::type;
template <class Element>
constexpr int kLanes = kVectorBytes / sizeof(Element);

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<std::uint32_t>;

template <class Element>
QKNORM_INLINE Vec<Element> splat(Element value) {
  return value - Vec<Element>{};
}

// For a loaded value that is used twice. GCC would load it twice, and loads are as scarce as
// products.
template <class V>
QKNORM_INLINE V in_register(V v) {
#if defined(QKNORM_X86)
  asm("" : "+v"(v));
#endif
  return v;
}

// a * b + c and c - a * b. The compiler may not fuse on its own (-ffp-contract=off), so every
// path through the kernel rounds alike.
#if defined(QKNORM_AVX512)
QKNORM_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
QKNORM_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
#elif defined(QKNORM_AVX2)
QKNORM_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
QKNORM_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
#elif defined(QKNORM_NEON)
QKNORM_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
QKNORM_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
QKNORM_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
QKNORM_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif

template <class V>
QKNORM_INLINE V square_root(V x) {
#if defined(QKNORM_AVX512)
  if constexpr (sizeof x[0] == 4) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(QKNORM_AVX2)
  if constexpr (sizeof x[0] == 4) return _mm256_sqrt_ps(x);
#elif defined(QKNORM_NEON)
  if constexpr (sizeof x[0] == 4) return vsqrtq_f32(x);
#endif
  for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
}

// Lanes First, First + Stride, ... of a followed by b.
template <int First, int Stride, class V, int... I>
QKNORM_INLINE auto pick(V a, V b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (First + Stride * I)...);
}

// Lanes First, First + 1, ... of a and of b, in turn.
template <int First, class V, int... I>
QKNORM_INLINE V zip(V a, V b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * int(sizeof...(I)))...);
}

template <class V>
QKNORM_INLINE auto sum_lanes(V v) {
  constexpr int half = sizeof(V) / sizeof(v[0]) / 2;
  if constexpr (half == 1) {
    return v[0] + v[1];
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, half>{};
    return sum_lanes(pick<0, 1>(v, v, lanes) + pick<half, 1>(v, v, lanes));
  }
}

// Lane i of the result is the sum of the lanes of v[i], added in the same order for every i. Only
// the first `count` of `v` are read.
template <class V, int Span = sizeof(V) / sizeof(V{}[0])>
QKNORM_INLINE V sum_each(const V* v, int count) {
  if constexpr (Span == 1) {
    return *v;
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, sizeof(V) / sizeof(V{}[0])>{};
    constexpr int half = Span / 2;
    const V a = sum_each<V, half>(v, count);
    const V b = count > half ? sum_each<V, half>(v + half, count - half) : a;
    return pick<0, 2>(a, b, lanes) + pick<1, 2>(a, b, lanes);
  }
}

// Of the result of a comparison.
template <class Mask>
QKNORM_INLINE bool all_set(Mask mask) {
#if defined(QKNORM_AVX512)
  return _mm512_movepi32_mask((__m512i)mask) == 0xffff;
#elif defined(QKNORM_AVX2)
  return _mm256_movemask_ps((__m256)mask) == 0xff;
#else
  return sum_lanes(mask) == -int(sizeof mask / sizeof mask[0]);
#endif
}

// Two vectors: what one vector of 16-bit values widens to.
template <class Real>
struct Block {
  static constexpr int kSize = 2 * kLanes<Real>;
  static constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<Real>>{};
  Vec<Real> lo, hi;

  // The even elements in `lo` and the odd ones in `hi`, and back.
  QKNORM_INLINE Block unzipped() const {
    return {pick<0, 2>(lo, hi, kEachLane), pick<1, 2>(lo, hi, kEachLane)};
  }
  QKNORM_INLINE Block zipped() const {
    return {zip<0>(lo, hi, kEachLane), zip<kLanes<Real> / 2>(lo, hi, kEachLane)};
  }

  // The same where lanes may come in any order, since AVX2 is slow to cross a vector's middle.
  // `in_split_order` gives that order to a vector with one value for each two elements.
  QKNORM_INLINE Block split() const {
#if defined(QKNORM_AVX2)
    if constexpr (sizeof(Real) == 4)
      return {_mm256_shuffle_ps(lo, hi, 0x88), _mm256_shuffle_ps(lo, hi, 0xdd)};
#endif
    return unzipped();
  }
  QKNORM_INLINE Block merged() const {
#if defined(QKNORM_AVX2)
    if constexpr (sizeof(Real) == 4)
      return {_mm256_unpacklo_ps(lo, hi), _mm256_unpackhi_ps(lo, hi)};
#endif
    return zipped();
  }
  static QKNORM_INLINE Vec<Real> in_split_order(Vec<Real> v) {
#if defined(QKNORM_AVX2)
    if constexpr (sizeof(Real) == 4) return __builtin_shufflevector(v, v, 0, 1, 4, 5, 2, 3, 6, 7);
#endif
    return v;
  }

  QKNORM_INLINE Block operator-() const { return {-lo, -hi}; }
  QKNORM_INLINE Block operator+(Block y) const { return {lo + y.lo, hi + y.hi}; }
  QKNORM_INLINE Block operator*(Block y) const { return {lo * y.lo, hi * y.hi}; }
  friend QKNORM_INLINE Block mul_add(Block x, Block y, Block z) {
    return {mul_add(x.lo, y.lo, z.lo), mul_add(x.hi, y.hi, z.hi)};
  }
};

// `x` in the lanes where `keys` is `key`, and `y` in the others.
template <class V, class Real>
QKNORM_INLINE V where_equal(V keys, Real key, V x, V y) {
  if constexpr (std::is_same_v<V, Block<Real>>) {
    return {where_equal(keys.lo, key, x.lo, y.lo), where_equal(keys.hi, key, x.hi, y.hi)};
  } else {
    return keys == key ? x : y;
  }
}

template <class V>
QKNORM_INLINE Words differing_bits(V x, V y) {
  if constexpr (sizeof x > sizeof(Words)) {
    return differing_bits(x.lo, y.lo) | differing_bits(x.hi, y.hi);
  } else {
    return (Words)x ^ (Words)y;
  }
}

// The unit of work: two blocks, or at the end of a row two vectors. Where RoPE applies, each lane
// of `a` turns with the same lane of `b`.
template <class Real, bool Full = true>
struct Pair {
  using Part = std::conditional_t<Full, Block<Real>, Vec<Real>>;
  static constexpr int kSize = 2 * sizeof(Part) / sizeof(Real);
  Part a, b;

  static QKNORM_INLINE Pair all(Real value) {
    const Vec<Real> v = splat(value);
    if constexpr (Full) {
      return {{v, v}, {v, v}};
    } else {
      return {v, v};
    }
  }

  // Tables in working memory hold pairs just as the registers do.
  static QKNORM_INLINE Pair at(const Real* table) {
    const auto* v = reinterpret_cast<const Vec<Real>*>(table);
    if constexpr (Full) {
      return {{v[0], v[1]}, {v[2], v[3]}};
    } else {
      return {v[0], v[1]};
    }
  }
  QKNORM_INLINE void put(Real* table) const {
    auto* v = reinterpret_cast<Vec<Real>*>(table);
    if constexpr (Full) {
      v[0] = a.lo, v[1] = a.hi, v[2] = b.lo, v[3] = b.hi;
    } else {
      v[0] = a, v[1] = b;
    }
  }

  QKNORM_INLINE Pair operator+(Pair y) const { return {a + y.a, b + y.b}; }
  QKNORM_INLINE Pair operator*(Pair y) const { return {a * y.a, b * y.b}; }
  friend QKNORM_INLINE Pair mul_add(Pair x, Pair y, Pair z) {
    return {mul_add(x.a, y.a, z.a), mul_add(x.b, y.b, z.b)};
  }

  // One vector, whose lanes add up to the sum of all these lanes, or of their products with `y`.
  QKNORM_INLINE Vec<Real> sum() const {
    if constexpr (Full) {
      return (a.lo + a.hi) + (b.lo + b.hi);
    } else {
      return a + b;
    }
  }
  QKNORM_INLINE Vec<Real> dot(Pair y) const {
    if constexpr (Full) {
      return mul_add(b.hi, y.b.hi, mul_add(b.lo, y.b.lo, mul_add(a.hi, y.a.hi, a.lo * y.a.lo)));
    } else {
      return mul_add(b, y.b, a * y.a);
    }
  }
};

// (a, b) -> (a cos - b sin, b cos + a sin), where `first` has the angles for a, and `second` those
// for b. Each holds cosines in its own `a`, and sines in its `b`.
template <bool Transposed, class P>
QKNORM_INLINE P turn(P x, P first, P second) {
  if (Transposed) {
    return {mul_add(x.b, second.b, x.a * first.a), mul_add(-x.a, first.b, x.b * second.a)};
  }
  return {mul_add(-x.b, first.b, x.a * first.a), mul_add(x.a, second.b, x.b * second.a)};
}

}  // namespace
}  // namespace qknorm
