// Moving vectors and rows: whole or up to a row's end, through the cache or past it.
#pragma once

#include "../runtime/plan.h"
#include "vector.h"

namespace qknorm {
namespace {

// How much of a vector lies inside the row: all of it, or a number of bytes, which may be
// negative or more than the vector holds.
struct Whole {};
QKNORM_INLINE Whole operator-(Whole, int64_t) { return {}; }
QKNORM_INLINE Whole operator*(Whole, int64_t) { return {}; }

template <class V>
QKNORM_INLINE V load_vector(const void* from, Whole = {}) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
QKNORM_INLINE void store_vector(void* to, V v, Whole = {}) {
  __builtin_memcpy(to, &v, sizeof v);
}

// The next two touch nothing past the row's end, and the load gives zeros there.
#if defined(QKNORM_AVX512)

QKNORM_INLINE __mmask64 first_bytes(int64_t bytes) {
  return _bzhi_u64(~0ull, bytes < 0 ? 0 : bytes > 64 ? 64 : bytes);
}

template <class V>
QKNORM_INLINE V load_vector(const void* from, int64_t bytes) {
  if constexpr (sizeof(V) == 32) {
    return (V)_mm256_maskz_loadu_epi8(__mmask32(first_bytes(bytes)), from);
  } else {
    return (V)_mm512_maskz_loadu_epi8(first_bytes(bytes), from);
  }
}

template <class V>
QKNORM_INLINE void store_vector(void* to, V v, int64_t bytes) {
  if constexpr (sizeof v == 32) {
    _mm256_mask_storeu_epi8(to, __mmask32(first_bytes(bytes)), (__m256i)v);
  } else {
    _mm512_mask_storeu_epi8(to, first_bytes(bytes), (__m512i)v);
  }
}

#else

template <class V>
__attribute__((noinline, cold)) V load_bytes(const void* from, int64_t bytes) {
  V v{};
  for (int64_t i = 0; i < bytes; ++i) {
    reinterpret_cast<char*>(&v)[i] = static_cast<const volatile char*>(from)[i];
  }
  return v;
}

// Not memcpy: around a call into the library, the loops would keep no vector in a register.
template <class V>
__attribute__((noinline, cold)) void store_bytes(void* to, V v, int64_t bytes) {
  for (int64_t i = 0; i < bytes; ++i) {
    static_cast<volatile char*>(to)[i] = reinterpret_cast<const char*>(&v)[i];
  }
}

// With a head size that is a multiple of 8, a row ends at the end of a vector or in its middle.
template <class V>
QKNORM_INLINE V load_vector(const void* from, int64_t bytes) {
  if (bytes >= int64_t(sizeof(V))) return load_vector<V>(from);
#if defined(QKNORM_AVX2)
  if (bytes == sizeof(V) / 2) {
    if constexpr (sizeof(V) == 32) return (V)_mm256_zextsi128_si256(load_vector<__m128i>(from));
    if constexpr (sizeof(V) == 16) return (V)_mm_set_epi64x(0, load_vector<int64_t>(from));
  }
#endif
  return bytes <= 0 ? V{} : load_bytes<V>(from, bytes);
}

template <class V>
QKNORM_INLINE void store_vector(void* to, V v, int64_t bytes) {
  if (bytes >= int64_t(sizeof v)) return store_vector(to, v);
#if defined(QKNORM_AVX2)
  if (bytes == sizeof v / 2) {
    if constexpr (sizeof v == 32) return store_vector(to, _mm256_castsi256_si128((__m256i)v));
    if constexpr (sizeof v == 16) return store_vector(to, ((__m128i)v)[0]);
  }
#endif
  if (bytes > 0) store_bytes(to, v, bytes);
}

#endif

#if defined(QKNORM_X86)
constexpr bool kStreams = true;
#else
constexpr bool kStreams = false;
#endif

// With `stream`, the write goes past the cache, which saves reading the line first. Then `to` is
// aligned, a row ends only where a vector does, and the rest of the line must follow at once.
template <class V, class Count>
QKNORM_INLINE void store_vector(void* to, V v, Count bytes, [[maybe_unused]] bool stream) {
#if defined(QKNORM_X86)
  if (stream) {
    if constexpr (!std::is_same_v<Count, Whole>) {
      if (bytes <= 0) return;
    }
    if constexpr (sizeof v == 16) _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)v);
    if constexpr (sizeof v == 32) _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)v);
#if defined(QKNORM_AVX512)
    if constexpr (sizeof v == 64) _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)v);
#endif
    return;
  }
#endif
  store_vector(to, v, bytes);
}

QKNORM_INLINE void finish_streaming() {
#if defined(QKNORM_X86)
  _mm_sfence();
#endif
}

// Asks for memory that is needed soon, `Bytes` at a time. That memory need not exist.
template <int64_t Bytes>
class Prefetcher {
 public:
  QKNORM_INLINE Prefetcher(const char* row, int64_t ahead, int64_t step = 0)
      : at_(reinterpret_cast<std::uintptr_t>(row) + ahead), step_(step) {}

  QKNORM_INLINE void next() {
#pragma GCC unroll 4
    for (int64_t line = 0; line < Bytes; line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const char*>(at_ + line), 0, 3);
    }
    at_ += step_;
  }

 private:
  std::uintptr_t at_;
  const int64_t step_;
};

// Only whole cache lines are streamed. Meanwhile as many bytes are prefetched from `ahead` of
// `input`, so that the memory is read while it is written.
void copy_bytes(char* to, const char* from, int64_t bytes, bool stream, const char* input,
                int64_t ahead) {
  const int64_t begin = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine;
  const int64_t end = begin + (bytes - begin) / kCacheLine * kCacheLine;
  if (!kStreams || !stream || end <= begin) return void(__builtin_memcpy(to, from, bytes));
  if (begin > 0) __builtin_memcpy(to, from, begin);
  Prefetcher<kVectorBytes> later(input, ahead, kVectorBytes);
  for (int64_t i = begin; i < end; i += kVectorBytes) {
    later.next();
    store_vector(to + i, load_vector<Words>(from + i), Whole{}, true);
  }
  if (end < bytes) __builtin_memcpy(to + end, from + end, bytes - end);
}

template <int ItemSize>
void copy_strided(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    __builtin_memcpy(to + i * to_stride, from + i * from_stride, ItemSize);
  }
}

// Into a row of adjacent elements. Models with interleaved pairs pass every other entry of their
// tables, so that case takes vectors.
template <int ItemSize>
void gather(char* to, const char* from, int64_t stride, int64_t n) {
  using Item = std::conditional_t<ItemSize == 2, std::uint16_t,
                                  std::conditional_t<ItemSize == 4, std::uint32_t, std::uint64_t>>;
  using V = Vec<Item>;
  constexpr int lanes = kLanes<Item>;
  constexpr auto each = std::make_integer_sequence<int, lanes>{};
  if (stride != 2 * ItemSize || n <= lanes)
    return copy_strided<ItemSize>(to, ItemSize, from, stride, n);
  const auto at = [&](int64_t i) { return load_vector<V>(from + i * ItemSize); };
  for (int64_t i = 0; i + lanes < n; i += lanes) {
    store_vector(to + i * ItemSize, pick<0, 2>(at(2 * i), at(2 * i + lanes), each));
  }
  const int64_t last = n - lanes;  // read from one item earlier, so as to end on the row's last
  store_vector(to + last * ItemSize, pick<1, 2>(at(2 * last - 1), at(2 * last - 1 + lanes), each));
}

}  // namespace
}  // namespace qknorm
