// The walk over a head's channels, a Pair at a time: the rotated ones, then the rest.
#pragma once

#include "../runtime/plan.h"
#include "formats.h"

namespace qknorm {
namespace {

template <bool Rotates, class Count>
struct Chunk {
  static constexpr bool kRotates = Rotates;
  int64_t first, second;  // the channels at which the two blocks start
  Count first_count, second_count;
  int64_t slot;   // where tables hold this chunk's Pair
  bool adjacent;  // partners are neighbours in memory, not half the rotated part apart

  template <class Format, class Real = typename Format::Real>
  QKNORM_INLINE Pair<Real> load(const char* row) const {
    Block<Real> x = Format::load(row + first * Format::kItemSize, first_count);
    Block<Real> y = Format::load(row + second * Format::kItemSize, second_count);
    if (!adjacent) return {x, y};
    if (!Format::kUnzips) x = x.unzipped(), y = y.unzipped();
    return {{x.lo, y.lo}, {x.hi, y.hi}};
  }

  template <class Format, class Real>
  QKNORM_INLINE void store(char* row, Pair<Real> pair, bool stream = false) const {
    Block<Real> x = pair.a, y = pair.b;
    if (adjacent) {
      x = {pair.a.lo, pair.b.lo}, y = {pair.a.hi, pair.b.hi};
      if (!Format::kUnzips) x = x.zipped(), y = y.zipped();
    }
    Format::store(row + first * Format::kItemSize, x, first_count, stream);
    Format::store(row + second * Format::kItemSize, y, second_count, stream);
  }

  // Asks for this chunk's share of a row that is needed soon. The row need not exist.
  template <class Format>
  QKNORM_INLINE void prefetch(std::uintptr_t row) const {
    constexpr int bytes = Pair<typename Format::Real>::kSize * Format::kItemSize;
    for (int line = 0; line < bytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(row + slot * Format::kItemSize + line), 0,
                         3);
    }
  }
};

// Stores a row's chunks. Streaming is quick only if each cache line is written in one go, so where
// a block is half a line, every other chunk waits for the next.
template <class Format>
class RowWriter {
  using Real = typename Format::Real;
  static constexpr int64_t kBlockBytes = Block<Real>::kSize * Format::kItemSize;

 public:
  QKNORM_INLINE RowWriter(char* row, bool stream) : row_(row), stream_(stream) {}

  template <class Chunk>
  QKNORM_INLINE void operator()(Chunk chunk, Pair<Real> pair) {
    if (kBlockBytes != 32 || !Chunk::kRotates || !stream_ || chunk.adjacent) {
      chunk.template store<Format>(row_, pair, stream_);
    } else if (chunk.slot & Pair<Real>::kSize) {
      const Pair<Real> earlier = Pair<Real>::at(waiting_);
      store_line(row_ + chunk.first * Format::kItemSize, earlier.a, pair.a);
      store_line(row_ + chunk.second * Format::kItemSize, earlier.b, pair.b);
    } else {
      pair.put(waiting_);
    }
  }

 private:
  static QKNORM_INLINE void store_line(char* middle, Block<Real> left, Block<Real> right) {
    Format::store(middle - kBlockBytes, left, Whole{}, true);
    Format::store(middle, right, Whole{}, true);
  }

  char* row_;
  bool stream_;
  Vec<Real> waiting_[4] = {};
};

struct Channels {
  int64_t count, pairs;
  bool interleaved;

  // `Fixed` is the count of a head that rotates whole, if it is known at compile time.
  template <class Real, int64_t Fixed = 0, class Visit>
  QKNORM_INLINE void walk(Visit visit) const {
    constexpr int64_t block = Block<Real>::kSize;
    static_assert(2 * block <= kWidestChunk);
    const auto whole_chunk = [&](int64_t i) QKNORM_LAMBDA {
      const int64_t first = interleaved ? 2 * i : i, gap = interleaved ? block : pairs;
      return Chunk<true, Whole>{first, first + gap, {}, {}, 2 * i, interleaved};
    };
    if constexpr (Fixed > 0) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < Fixed / 2; i += block) {
        visit(whole_chunk(i));
      }
      return;
    }
    int64_t i = 0;
    for (; i + block <= pairs; i += block) visit(whole_chunk(i));
    if (const int64_t left = pairs - i; left > 0) {
      using Tail = Chunk<true, int64_t>;
      visit(interleaved ? Tail{2 * i, 2 * i + block, 2 * left, 2 * left - block, 2 * i, true}
                        : Tail{i, pairs + i, left, left, 2 * i, false});
      i += block;
    }
    int64_t slot = 2 * i, c = 2 * pairs;
    for (; c + 2 * block <= count; c += 2 * block, slot += 2 * block) {
      visit(Chunk<false, Whole>{c, c + block, {}, {}, slot, false});
    }
    if (const int64_t left = count - c; left > 0) {
      visit(Chunk<false, int64_t>{c, c + block, left, left - block, slot, false});
    }
  }
};

}  // namespace
}  // namespace qknorm
