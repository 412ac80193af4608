// From a batch's float32 results to a float8 cache or query.
#pragma once

#include "tile.h"

namespace qknorm {
namespace {

using Bytes = Vec<std::uint8_t, kLanes<float>>;

// To nearest, ties to even, and no further than the largest finite value. Both formats have a NaN
// of all ones.
template <int Mantissa, int Bias, int Largest>
QKNORM_INLINE Bytes to_float8(Floats x) {
  constexpr int dropped = 23 - Mantissa;
  const Floats whole = (Floats)((Words)x & 0x7fffffffu);
  const Floats size = whole < float(Largest) ? whole : splat(float(Largest));
  const Words bits = (Words)size;
  // This number's last bit is worth the format's smallest step: adding it does the rounding.
  const Floats coarse = splat(float(1 << (dropped + 1 - Bias)));
  const Words subnormal = (Words)(size + coarse) - (Words)coarse;
  constexpr std::uint32_t rebias = (127 - Bias) << 23, half = (1 << (dropped - 1)) - 1;
  Words result = (bits + (half - rebias) + (bits >> dropped & 1u)) >> dropped;
  result = size < 2.0f / (1 << Bias) ? subnormal : result;
  result = x != x ? splat(0x7fu) : result;
  result |= (Words)x >> 24 & 0x80u;
#if defined(QKNORM_AVX2)
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)result),
                                          _mm256_extracti128_si256((__m256i)result, 1));
  return (Bytes)_mm_packus_epi16(halves, halves)[0];
#else
  return __builtin_convertvector(result, Bytes);
#endif
}

#if defined(QKNORM_AVX2)
// The same for four vectors, mostly in 16-bit lanes. Over 2^(15 - Bias), a number has the exponent
// in float16 that it has in float8, subnormals too. On its way there it is cut to 6 bits of
// mantissa, of which the last is set if any was lost, so that only the second rounding counts.
template <int Mantissa, int Bias, int Largest>
QKNORM_INLINE __m256i four_to_float8(const char* from, float scale) {
  using Halves = Vec<std::uint16_t>;
  constexpr std::uint16_t dropped = 10 - Mantissa, half = (1 << (dropped - 1)) - 1;
  constexpr std::uint16_t largest = Largest == 448 ? 0x7e : 0x7b;  // its bits
  const auto to_half = [&](int i) QKNORM_LAMBDA {
    const Floats x = load_vector<Floats>(from + i * kVectorBytes) / (scale * (1 << (15 - Bias)));
    const __m256i lost = (__m256i)((Words)x & 0x1ffffu);
    const __m256i odd = (__m256i)x | _mm256_sign_epi32(_mm256_set1_epi32(0x20000), lost);
    return _mm256_cvtps_ph((__m256)odd, _MM_FROUND_TO_ZERO);
  };
  const auto rounded = [](__m256i x) QKNORM_LAMBDA {
    const __m256i whole = (__m256i)((Halves)x & 0x7fff);
    const Halves size = (Halves)_mm256_min_epi16(whole, _mm256_set1_epi16(largest << dropped));
    const Halves bits = (size + half + (size >> dropped & 1)) >> dropped;
    return (__m256i)bits | _mm256_cmpgt_epi16(whole, _mm256_set1_epi16(0x7c00));
  };
  // Packing takes the vectors' halves in turn, and keeps each sign.
  const __m256i a = _mm256_set_m128i(to_half(2), to_half(0));
  const __m256i b = _mm256_set_m128i(to_half(3), to_half(1));
  const __m256i sign = _mm256_set1_epi8(-0x80);
  return (_mm256_packs_epi16(rounded(a), rounded(b)) & ~sign) | (_mm256_packs_epi16(a, b) & sign);
}
#endif

// The bytes may overwrite the floats. Both go on to the end of a vector.
template <int... Format>
QKNORM_INLINE void round_row(char* to, const char* from, int64_t count, float scale) {
  int64_t i = 0;
#if defined(QKNORM_AVX2)
  for (; i + kVectorBytes <= count && scale < 0x1p100f; i += kVectorBytes) {
    store_vector(to + i, (Words)four_to_float8<Format...>(from + 4 * i, scale));
  }
#endif
  for (; i < count; i += kLanes<float>) {
    const Floats x = load_vector<Floats>(from + 4 * i);
    store_vector(to + i, to_float8<Format...>(scale == 1 ? x : x / scale));
  }
}

float scale_of_head(const Side& side, int64_t head) {
  const Array& scales = side.scales;
  if (!scales.present) return float(side.scale);
  const bool each = scales.axes == 1 && scales.shape[0] > 1;
  return load_vector<float>(scales.data + (each ? head * scales.strides[0] : 0));
}

// The results lie in `tile.staging`, and the batch begins at head `first` of its lines.
template <class Real>
void store_float8(const Tile<Real>& tile, const Grid<Real>& batch, int64_t first) {
  const Array& out = tile.side->out;
  const int64_t dim = tile.dim, step = out.strides[out.axes - 1];
  const int64_t together = step == 1 && batch.head.out == dim ? batch.heads : 1;
  char* bytes = tile.staging - kCacheLine;  // so that no float is overwritten before it is read
  for (int64_t l = 0; l < batch.lines; ++l) {
    for (int64_t h = 0; h < batch.heads; ++h) {
      const char* floats = tile.staging + (l * batch.heads + h) * dim * 4;
      const float scale = scale_of_head(*tile.side, first + h);
      out.dtype == DType::e4m3 ? round_row<3, 7, 448>(bytes + h * dim, floats, dim, scale)
                               : round_row<2, 15, 57344>(bytes + h * dim, floats, dim, scale);
    }
    for (int64_t h = 0; h < batch.heads; h += together) {
      const Rows<Real> rows = batch.at(l, h);
      step == 1 ? copy_bytes(rows.out, bytes + h * dim, together * dim, tile.is_large, rows.x,
                             2 * tile.x_ahead)
                : copy_strided<1>(rows.out, step, bytes + h * dim, 1, dim);
    }
  }
}

}  // namespace
}  // namespace qknorm
