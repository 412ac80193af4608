// The walk over a head's channels, a Pair at a time: the rotated ones, then the rest.
#pragma once

#include "formats.h"

namespace qknorm {
namespace {

// Where a chunk's result goes: through the cache, past it, or unrounded into a buffer.
enum Target { kCache, kStream, kFloat32 };

// A full chunk lies wholly inside the row. The others are half its size, and may reach past the
// end.
template <class Real, bool Rotates, bool Full>
struct Chunk {
  using P = Pair<Real, Full>;
  static constexpr bool kRotates = Rotates, kFull = Full;
  int64_t first, second;  // the channels at which the two parts start
  int64_t left;           // how many pairs, or channels that do not rotate, the row still has
  int64_t slot;           // where tables hold this chunk's Pair
  bool adjacent;          // partners are neighbours in memory, not half the rotated part apart

  QKNORM_INLINE P at(const Real* table) const { return P::at(table + slot); }

  template <class Format>
  QKNORM_INLINE P load(const char* row) const {
    const char *a = row + first * Format::kItemSize, *b = row + second * Format::kItemSize;
    if constexpr (Full) {
      Block<Real> x = Format::load(a, Whole{}), y = Format::load(b, Whole{});
      if (!adjacent) return {x, y};
      if (!Format::kUnzips) x = x.split(), y = y.split();
      return {{x.lo, y.lo}, {x.hi, y.hi}};
    } else {
      Block<Real> x = is_apart() ? Format::load_apart(a, b, left) : Format::load(a, channels());
      if (adjacent && !Format::kUnzips) x = x.split();
      return {x.lo, x.hi};
    }
  }

  template <class Format>
  QKNORM_INLINE void store(char* row, P pair, bool stream = false) const {
    char *a = row + first * Format::kItemSize, *b = row + second * Format::kItemSize;
    if constexpr (Full) {
      Block<Real> x = pair.a, y = pair.b;
      if (adjacent) {
        x = {pair.a.lo, pair.b.lo}, y = {pair.a.hi, pair.b.hi};
        if (!Format::kUnzips) x = x.merged(), y = y.merged();
      }
      Format::store(a, x, Whole{}, stream), Format::store(b, y, Whole{}, stream);
    } else {
      Block<Real> x{pair.a, pair.b};
      if (adjacent && !Format::kUnzips) x = x.merged();
      is_apart() ? Format::store_apart(a, b, x, left, stream)
                 : Format::store(a, x, channels(), stream);
    }
  }

  // A result. Streaming is quick only if each cache line is written in one go. So where a block is
  // half a line, every other chunk waits for the next, in a line of `waiting` that is this row's
  // own.
  template <class Format, bool Backward>
  QKNORM_INLINE void write(char* row, P pair, Target target, char* waiting) const {
    if (!Backward && !std::is_same_v<Format, Wide<float>> &&
        __builtin_expect(target == kFloat32, 0)) {
      return store<Float32For<Format>>(row, pair);
    }
    if (!kStreams || target != kStream) return store<Format>(row, pair);
    if constexpr (kStreams && Full && Rotates &&
                  Block<Real>::kSize * Format::kItemSize == kCacheLine / 2) {
      constexpr int half = kCacheLine / 2;
      const auto finish = [&](int64_t channel, const char* left, Block<Real> right) QKNORM_LAMBDA {
        char* middle = row + channel * Format::kItemSize;
        store_vector(middle - half, load_vector<Vec<char, half>>(left), Whole{}, true);
        Format::store(middle, right, Whole{}, true);
      };
      if (is_apart() && slot & P::kSize) {
        return finish(first, waiting, pair.a), finish(second, waiting + half, pair.b);
      }
      if (is_apart()) {
        Format::store(waiting, pair.a, Whole{}, false);
        return Format::store(waiting + half, pair.b, Whole{}, false);
      }
    }
    store<Format>(row, pair, true);
  }

  // One value for each pair, from their natural order into that of either part of `load`.
  template <class Format>
  QKNORM_INLINE typename P::Part in_lane_order(typename P::Part x) const {
    const auto split = [](Vec<Real> v) QKNORM_LAMBDA { return Block<Real>::in_split_order(v); };
    if constexpr (Full) {
      if (Format::kUnzips) return adjacent ? x : x.unzipped();
      return adjacent ? Block<Real>{split(x.lo), split(x.hi)} : x;
    } else {
      return adjacent && !Format::kUnzips ? split(x) : x;
    }
  }

  // From a row of such values.
  template <class Format>
  QKNORM_INLINE typename P::Part load_per_pair(const char* row) const {
    row += slot / 2 * Format::kItemSize;
    if constexpr (Full) {
      const Block<Real> x = Format::load(row, Whole{});
      return !Format::kUnzips ? in_lane_order<Format>(x) : adjacent ? x.zipped() : x;
    } else {
      return in_lane_order<Format>(Format::load_apart(row, row, left).lo);
    }
  }

 private:
  QKNORM_INLINE bool is_apart() const { return Rotates && !adjacent; }
  QKNORM_INLINE int64_t channels() const { return Rotates ? 2 * left : left; }
};

struct Channels {
  int64_t count, pairs;
  bool interleaved;

  template <class Real, class Visit>
  QKNORM_INLINE void walk(Visit visit) const {
    walk_rotated<Real>(visit), walk_rest<Real>(visit);
  }

  template <class Real, class Visit>
  QKNORM_INLINE void walk_rotated(Visit visit) const {
    constexpr int64_t block = Block<Real>::kSize;
    static_assert(2 * block <= kWidestChunk);
    const int64_t step = interleaved ? 2 : 1, gap = interleaved ? block : pairs;
    int64_t i = 0;
    for (; i + block <= pairs; i += block) {
      visit(Chunk<Real, true, true>{step * i, step * i + gap, pairs - i, 2 * i, interleaved});
    }
#pragma GCC unroll 1
    for (; i < pairs; i += block / 2) {
      visit(Chunk<Real, true, false>{step * i, step * i + gap, pairs - i, 2 * i, interleaved});
    }
  }

  // For a count that is known at compile time, where all channels rotate.
  template <class Real, int64_t Count, class Visit>
  static QKNORM_INLINE void walk_unrolled(Visit visit) {
    static_assert(Count % Pair<Real>::kSize == 0);
#pragma GCC unroll 8
    for (int64_t i = 0; i < Count / 2; i += Block<Real>::kSize) {
      visit(Chunk<Real, true, true>{i, i + Count / 2, Count / 2 - i, 2 * i, false});
    }
  }

  template <class Real, class Visit>
  QKNORM_INLINE void walk_rest(Visit visit) const {
    constexpr int64_t block = Block<Real>::kSize;
    int64_t c = 2 * pairs, slot = (c + block - 1) / block * block;
    for (; c + 2 * block <= count; c += 2 * block, slot += 2 * block) {
      visit(Chunk<Real, false, true>{c, c + block, count - c, slot, false});
    }
#pragma GCC unroll 1
    for (; c < count; c += block, slot += block) {
      visit(Chunk<Real, false, false>{c, c, count - c, slot, false});
    }
  }
};

}  // namespace
}  // namespace qknorm
