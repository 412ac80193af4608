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

// Lane i of the result is the sum of the lanes of v[i], added in the same order for every i.
template <int Count, class V, int Lanes = sizeof(V) / sizeof(V{}[0])>
QKNORM_INLINE V sum_each(const V* v) {
  constexpr auto lanes = std::make_integer_sequence<int, sizeof(V) / sizeof(V{}[0])>{};
  V halved[(Count + 1) / 2];
#pragma GCC unroll 8
  for (int i = 0; i < Count; i += 2) {
    const V a = v[i], b = v[i + 1 < Count ? i + 1 : i];
    halved[i / 2] = pick<0, 2>(a, b, lanes) + pick<1, 2>(a, b, lanes);
  }
  if constexpr (Lanes == 2) {
    return halved[0];
  } else {
    return sum_each<(Count + 1) / 2, V, Lanes / 2>(halved);
  }
}

template <class Real, int... I>
QKNORM_INLINE Vec<Real> counting(std::integer_sequence<int, I...>) {
  return Vec<Real>{Real(I)...};
}

// v[lane] = value, without a trip through memory.
template <class Real>
QKNORM_INLINE Vec<Real> with_lane(Vec<Real> v, int lane, Real value) {
  const Vec<Real> numbers = counting<Real>(std::make_integer_sequence<int, kLanes<Real>>{});
  return numbers == Real(lane) ? splat(value) : v;
}

// Of the result of a comparison.
template <class Mask>
QKNORM_INLINE bool all_set(Mask mask) {
  return sum_lanes(mask) == -int(sizeof mask / sizeof mask[0]);
}

// How much of a vector lies inside the row: all of it, or a number of bytes, which may be
// negative or more than the vector holds.
struct Whole {};
QKNORM_INLINE Whole operator-(Whole, std::int64_t) { return {}; }
QKNORM_INLINE Whole operator*(Whole, std::int64_t) { return {}; }

template <class V>
QKNORM_INLINE int bytes_inside(std::int64_t bytes) {
  return bytes < 0 ? 0 : bytes > int(sizeof(V)) ? int(sizeof(V)) : int(bytes);
}

template <class V>
QKNORM_INLINE V load_vector(const void* from, Whole = {}) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

// Touches nothing past the row's end, and gives zeros there.
template <class V>
QKNORM_INLINE V load_vector(const void* from, std::int64_t bytes) {
  V v{};
#if defined(QKNORM_AVX512)
  const __m512i wide = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, bytes_inside<V>(bytes)), from);
  __builtin_memcpy(&v, &wide, sizeof v);
#else
  __builtin_memcpy(&v, from, bytes_inside<V>(bytes));
#endif
  return v;
}

// With `stream`, `to` is aligned and the write does not first read the cache line.
template <class V>
QKNORM_INLINE void store_vector(void* to, V v, Whole = {}, [[maybe_unused]] bool stream = false) {
#if defined(QKNORM_X86)
  if (stream) {
    if constexpr (sizeof v == 16) _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)v);
    if constexpr (sizeof v == 32) _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)v);
#if defined(QKNORM_AVX512)
    if constexpr (sizeof v == 64) _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)v);
#endif
    return;
  }
#endif
  __builtin_memcpy(to, &v, sizeof v);
}

template <class V>
QKNORM_INLINE void store_vector(void* to, V v, std::int64_t bytes, bool = false) {
#if defined(QKNORM_AVX512)
  __m512i wide{};
  __builtin_memcpy(&wide, &v, sizeof v);
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, bytes_inside<V>(bytes)), wide);
#else
  __builtin_memcpy(to, &v, bytes_inside<V>(bytes));
#endif
}

QKNORM_INLINE void finish_streaming() {
#if defined(QKNORM_X86)
  _mm_sfence();
#endif
}

// Two vectors: what one vector of 16-bit values widens to.
template <class Real>
struct Block {
  static constexpr int kSize = 2 * kLanes<Real>;
  static constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<Real>>{};
  Vec<Real> lo, hi;

  static QKNORM_INLINE Block all(Real value) { return {splat(value), splat(value)}; }

  // The even elements in `lo` and the odd ones in `hi`, and back.
  QKNORM_INLINE Block unzipped() const {
    return {pick<0, 2>(lo, hi, kEachLane), pick<1, 2>(lo, hi, kEachLane)};
  }
  QKNORM_INLINE Block zipped() const {
    return {zip<0>(lo, hi, kEachLane), zip<kLanes<Real> / 2>(lo, hi, kEachLane)};
  }

  QKNORM_INLINE Block operator-() const { return {-lo, -hi}; }
  QKNORM_INLINE Block operator+(Block y) const { return {lo + y.lo, hi + y.hi}; }
  QKNORM_INLINE Block operator*(Block y) const { return {lo * y.lo, hi * y.hi}; }
  friend QKNORM_INLINE Block mul_add(Block x, Block y, Block z) {
    return {mul_add(x.lo, y.lo, z.lo), mul_add(x.hi, y.hi, z.hi)};
  }
};

// The unit of work. Where RoPE applies, each lane of `a` turns with the same lane of `b`.
template <class Real>
struct Pair {
  static constexpr int kSize = 2 * Block<Real>::kSize;
  Block<Real> a, b;

  static QKNORM_INLINE Pair all(Real value) {
    return {Block<Real>::all(value), Block<Real>::all(value)};
  }

  // Tables in working memory hold pairs just as the registers do.
  static QKNORM_INLINE Pair at(const Vec<Real>* v) { return {{v[0], v[1]}, {v[2], v[3]}}; }
  static QKNORM_INLINE Pair at(const Real* table) { return at((const Vec<Real>*)table); }
  QKNORM_INLINE void put(Vec<Real>* v) const { v[0] = a.lo, v[1] = a.hi, v[2] = b.lo, v[3] = b.hi; }
  QKNORM_INLINE void put(Real* table) const { put((Vec<Real>*)table); }

  QKNORM_INLINE Pair operator+(Pair y) const { return {a + y.a, b + y.b}; }
  QKNORM_INLINE Pair operator*(Pair y) const { return {a * y.a, b * y.b}; }
  friend QKNORM_INLINE Pair mul_add(Pair x, Pair y, Pair z) {
    return {mul_add(x.a, y.a, z.a), mul_add(x.b, y.b, z.b)};
  }
};

// (a, b) -> (a cos - b sin, b cos + a sin), with the cosines in `angle.a` and the sines in
// `angle.b`. The transpose turns the other way.
template <bool Transposed, class Real>
QKNORM_INLINE Pair<Real> turn(Pair<Real> x, Pair<Real> angle) {
  angle = {{in_register(angle.a.lo), in_register(angle.a.hi)},
           {in_register(angle.b.lo), in_register(angle.b.hi)}};
  const Block<Real> a = x.a * angle.a, b = x.b * angle.a;
  if (Transposed) return {mul_add(x.b, angle.b, a), mul_add(-x.a, angle.b, b)};
  return {mul_add(-x.b, angle.b, a), mul_add(x.a, angle.b, b)};
}

}  // namespace
}  // namespace qknorm
