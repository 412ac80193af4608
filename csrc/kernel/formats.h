// How each dtype is widened into a Block, and rounded back to nearest, ties to even.
//
// `count` is Whole, or the number of elements left in the row. `load` and `store` move neighbouring
// elements: a format with kUnzips keeps the even ones in `lo` and the odd ones in `hi`, and the
// others keep them in order. `load_apart` and `store_apart` give `lo` and `hi` a place each.
#pragma once

#include "memory.h"

namespace qknorm {
namespace {

// A format that moves one vector at a time. `Codec` has its `Raw` type, `widen` and `narrow`.
template <class Codec, bool Unzips = false>
struct ByVector {
  using Real = typename Codec::Real;
  using Raw = typename Codec::Raw;
  static constexpr int kItemSize = sizeof(Raw) / kLanes<Real>;
  static constexpr bool kUnzips = Unzips;

  template <class Count>
  static QKNORM_INLINE Block<Real> load(const char* from, Count count) {
    const Block<Real> x{get(from, count), get(from + sizeof(Raw), count - kLanes<Real>)};
    return Unzips ? x.unzipped() : x;
  }

  template <class Count>
  static QKNORM_INLINE void store(char* to, Block<Real> x, Count count, bool stream) {
    if (Unzips) x = x.zipped();
    put(to, x.lo, count, stream), put(to + sizeof(Raw), x.hi, count - kLanes<Real>, stream);
  }

  static QKNORM_INLINE Block<Real> load_apart(const char* lo, const char* hi, int64_t count) {
    return {get(lo, count), get(hi, count)};
  }

  static QKNORM_INLINE void store_apart(char* lo, char* hi, Block<Real> x, int64_t count,
                                        bool stream) {
    put(lo, x.lo, count, stream), put(hi, x.hi, count, stream);
  }

 private:
  template <class Count>
  static QKNORM_INLINE Vec<Real> get(const char* from, Count count) {
    return Codec::widen(load_vector<Raw>(from, count * kItemSize));
  }

  template <class Count>
  static QKNORM_INLINE void put(char* to, Vec<Real> x, Count count, bool stream) {
    store_vector(to, Codec::narrow(x), count * kItemSize, stream);
  }
};

// float or double in memory, held in registers as Real.
template <class Stored, class RealType>
struct Cast {
  using Real = RealType;
  using Raw = Vec<Stored, kLanes<Real> * sizeof(Stored)>;
  static QKNORM_INLINE Vec<Real> widen(Raw x) { return __builtin_convertvector(x, Vec<Real>); }
  static QKNORM_INLINE Raw narrow(Vec<Real> x) { return __builtin_convertvector(x, Raw); }
};

template <class Real>
using Wide = ByVector<Cast<Real, Real>>;

// Float32 weights and tables, in the lane order of the format they go with.
template <class Format>
using Float32For = ByVector<Cast<float, typename Format::Real>, Format::kUnzips>;

// One 16-bit value for each lane of Floats.
using Shorts = Vec<std::uint16_t, kVectorBytes / 2>;

// Two bfloat16 values are one 32-bit lane: a shift gives the even one and a mask the odd one.
struct BFloat16 {
  using Real = float;
  static constexpr int kItemSize = 2;
  static constexpr bool kUnzips = true;

  template <class Count>
  static QKNORM_INLINE Block<float> load(const char* from, Count count) {
    const Words both = in_register(load_vector<Words>(from, count * kItemSize));
    return {(Floats)(both << 16), (Floats)(both & 0xffff0000u)};
  }

  // Rounds up when the dropped half, with the kept half's last bit to break ties, is over 0x8000.
  // A NaN whose payload is all ones would round up to zero. None gets here: arithmetic makes
  // none, and `with_plain_nans` removes those of float32 weights and tables.
  // avx512_bf16's own conversion is not used, since it flushes subnormal results to zero.
  static QKNORM_INLINE Words narrow(Words even, Words odd) {
#if defined(QKNORM_AVX512)
    const __m512i e = (__m512i)even, o = (__m512i)odd;
    const __m512i swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    __mmask64 low = 0x3333333333333333, high = ~low;
    __m512i tie = _mm512_set1_epi16(-0x8000), one = _mm512_set1_epi16(1);
    // Hiding their values keeps the constants in registers. GCC would rebuild them at each use.
    asm("" : "+k"(low));
    asm("" : "+k"(high));
    asm("" : "+v"(tie));
    asm("" : "+v"(one));
    const __m512i kept = _mm512_mask_shuffle_epi8(o, low, e, swap);
    const __m512i dropped = _mm512_mask_shuffle_epi8(e, high, o, swap);
    const __mmask32 up = _mm512_cmpgt_epu16_mask(dropped | (kept & one), tie);
    return (Words)_mm512_mask_add_epi16(kept, up, kept, one);
#elif defined(QKNORM_AVX2)
    const __m256i kept = _mm256_blend_epi16((__m256i)(even >> 16), (__m256i)odd, 0xaa);
    const __m256i dropped = _mm256_blend_epi16((__m256i)even, (__m256i)(odd << 16), 0xaa);
    const __m256i up = _mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, _mm256_set1_epi16(1)));
    return (Words)_mm256_add_epi16(kept, _mm256_srli_epi16(up, 15));
#else
    const auto round = [](Words x) QKNORM_LAMBDA { return x + 0x7fffu + (x >> 16 & 1u); };
    return round(even) >> 16 | (round(odd) & 0xffff0000u);
#endif
  }

  template <class Count>
  static QKNORM_INLINE void store(char* to, Block<float> x, Count count, bool stream) {
    store_vector(to, narrow((Words)x.lo, (Words)x.hi), count * kItemSize, stream);
  }

  static QKNORM_INLINE Block<float> load_apart(const char* lo, const char* hi, int64_t count) {
    return {widen(load_vector<Shorts>(lo, count * kItemSize)),
            widen(load_vector<Shorts>(hi, count * kItemSize))};
  }

  // Neither half fills a cache line, so a row that streams has none.
  static QKNORM_INLINE void store_apart(char* lo, char* hi, Block<float> x, int64_t count, bool) {
    const Words both = narrow((Words)x.lo, (Words)x.hi);
#if defined(QKNORM_AVX2)
    const __m256i order = _mm256_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100,
                                            0x0f0e0b0a07060302, 0x0d0c090805040100);
    const auto sorted =
        (Halves)_mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)both, order), 0xd8);
#else
    const Halves sorted = unzip((Halves)both, std::make_integer_sequence<int, 2 * kLanes<float>>{});
#endif
    constexpr auto lanes = Block<float>::kEachLane;
    store_vector(lo, pick<0, 1>(sorted, sorted, lanes), count * kItemSize);
    store_vector(hi, pick<kLanes<float>, 1>(sorted, sorted, lanes), count * kItemSize);
  }

 private:
  using Halves = Vec<std::uint16_t>;

  static QKNORM_INLINE Floats widen(Shorts x) {
#if defined(QKNORM_AVX512)
    return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x) << 16);
#elif defined(QKNORM_AVX2)
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)x) << 16);
#else
    return (Floats)(__builtin_convertvector(x, Words) << 16);
#endif
  }

  template <int... I>
  static QKNORM_INLINE Halves unzip(Halves x, std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(x, x, (2 * I % sizeof...(I) + 2 * I / sizeof...(I))...);
  }
};

struct Half {
  using Real = float;
  using Raw = Shorts;

#if defined(QKNORM_AVX512)
  static QKNORM_INLINE Floats widen(Raw x) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x); }
  static QKNORM_INLINE Raw narrow(Floats x) { return (Raw)_mm512_maskz_cvtps_ph(0xffff, x, 0); }
#elif defined(QKNORM_AVX2)
  static QKNORM_INLINE Floats widen(Raw x) { return _mm256_cvtph_ps((__m128i)x); }
  static QKNORM_INLINE Raw narrow(Floats x) { return (Raw)_mm256_cvtps_ph(x, 0); }
#elif defined(QKNORM_NEON)
  static QKNORM_INLINE Floats widen(Raw x) { return vcvt_f32_f16((float16x4_t)x); }
  static QKNORM_INLINE Raw narrow(Floats x) { return (Raw)vcvt_f16_f32(x); }
#else
  // Neither direction makes a subnormal float, so both hold when the CPU flushes those to zero.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static QKNORM_INLINE Floats widen(Raw x) {
    const Words bits = __builtin_convertvector(x, Words), size = bits & 0x7fffu;
    const Floats subnormal = __builtin_convertvector((Vec<std::int32_t>)size, Floats) * 0x1p-24f;
    Words wide = (size << 13) + kRebias;
    wide = size < 0x0400u ? (Words)subnormal : wide;
    wide = size >= 0x7c00u ? wide | 0x7f800000u : wide;
    return (Floats)(wide | (bits & 0x8000u) << 16);
  }

  static QKNORM_INLINE Raw narrow(Floats x) {
    const Words size = (Words)x & 0x7fffffffu;
    // The last bit of 0.5f is worth 2^-24, a float16's smallest step: adding it does the rounding.
    const Words subnormal = (Words)((Floats)size + 0.5f) - (Words)splat(0.5f);
    Words half = (size - kRebias + 0xfffu + (size >> 13 & 1u)) >> 13;
    half = (Floats)size < 0x1p-14f ? subnormal : half;
    half = (Floats)size >= 65536.0f ? splat(0x7c00u) : half;
    half = x != x ? splat(0x7e00u) : half;
    return __builtin_convertvector(half | ((Words)x >> 16 & 0x8000u), Raw);
  }
#endif
};

using Float16 = ByVector<Half>;

template <class V>
QKNORM_INLINE V with_plain_nans(V x) {
  return x != x ? __builtin_nanf("") - V{} : x;
}

template <class Real>
QKNORM_INLINE Block<Real> with_plain_nans(Block<Real> x) {
  return {with_plain_nans(x.lo), with_plain_nans(x.hi)};
}

}  // namespace
}  // namespace qknorm
