// How each dtype is widened into a Block, and rounded back to nearest, ties to even.
//
// `count` is Whole, or the number of elements left in the row. A format with kUnzips keeps the even
// elements in `lo` and the odd ones in `hi`; the others keep them in order.
#pragma once

#include "vector.h"

namespace qknorm {
namespace {

// float or double in memory, held in registers as Real.
template <class Stored, class RealType = Stored, bool Unzips = false>
struct Wide {
  using Real = RealType;
  static constexpr int kItemSize = sizeof(Stored);
  static constexpr bool kUnzips = Unzips;
  static constexpr int kBytes = kLanes<Real> * kItemSize;
  using Raw = Vec<Stored, kBytes>;

  template <class Count>
  static QKNORM_INLINE Block<Real> load(const char* from, Count count) {
    const Raw lo = load_vector<Raw>(from, count * kItemSize);
    const Raw hi = load_vector<Raw>(from + kBytes, count * kItemSize - kBytes);
    const Block<Real> x{__builtin_convertvector(lo, Vec<Real>),
                        __builtin_convertvector(hi, Vec<Real>)};
    return Unzips ? x.unzipped() : x;
  }

  template <class Count>
  static QKNORM_INLINE void store(char* to, Block<Real> x, Count count, bool stream) {
    if (Unzips) x = x.zipped();
    store_vector(to, __builtin_convertvector(x.lo, Raw), count * kItemSize, stream);
    store_vector(to + kBytes, __builtin_convertvector(x.hi, Raw), count * kItemSize - kBytes,
                 stream);
  }
};

// Float32 weights and tables, in the lane order of the format they go with.
template <class Format>
using Float32For = Wide<float, typename Format::Real, Format::kUnzips>;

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
};

struct Float16 {
  using Real = float;
  static constexpr int kItemSize = 2;
  static constexpr bool kUnzips = false;
  static constexpr int kBytes = kVectorBytes / 2;
  using Raw = Vec<std::uint16_t, kBytes>;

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

  template <class Count>
  static QKNORM_INLINE Block<float> load(const char* from, Count count) {
    return {widen(load_vector<Raw>(from, count * kItemSize)),
            widen(load_vector<Raw>(from + kBytes, count * kItemSize - kBytes))};
  }

  template <class Count>
  static QKNORM_INLINE void store(char* to, Block<float> x, Count count, bool stream) {
    store_vector(to, narrow(x.lo), count * kItemSize, stream);
    store_vector(to + kBytes, narrow(x.hi), count * kItemSize - kBytes, stream);
  }
};

template <class Real>
QKNORM_INLINE Block<Real> with_plain_nans(Block<Real> x) {
  const Vec<Real> nan = splat(Real(__builtin_nanf("")));
  return {x.lo != x.lo ? nan : x.lo, x.hi != x.hi ? nan : x.hi};
}

}  // namespace
}  // namespace qknorm
