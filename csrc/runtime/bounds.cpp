#include "bounds.h"

#include <limits>
#include <stdexcept>
#include <string>

#include "integers.h"

namespace qknorm {
namespace {

struct Range {
  int64_t begin, end;
};

// The first element that is outside `range`, or null.
const char* find_outside(const Array& array, Range range, const char* at, int axis) {
  if (axis == array.axes) {
    const int64_t value = read_integer(array, at);
    const bool wrapped = value < 0 && array.dtype != DType::signed_int;
    return wrapped || value < range.begin || value >= range.end ? at : nullptr;
  }
  for (int64_t i = 0; i < array.shape[axis]; ++i, at += array.strides[axis]) {
    if (const char* found = find_outside(array, range, at, axis + 1)) return found;
    if (array.strides[axis] == 0) break;  // a broadcast axis may be of any length
  }
  return nullptr;
}

// `expected` gives the end of the message.
template <class Expected>
void check(const char* name, const Array& array, Range range, Expected expected) {
  const char* at = find_outside(array, range, array.data, 0);
  if (!at) return;
  const int64_t value = read_integer(array, at);
  const std::string text = array.dtype == DType::signed_int ? std::to_string(value)
                                                            : std::to_string(std::uint64_t(value));
  throw std::invalid_argument(name + (" holds " + text) + ", but " + expected());
}

}  // namespace

void check_bounds(const Call& call) {
  if (call.positions.present && call.cos.present) {
    const int64_t rows = call.cos.shape[0];
    check("positions", call.positions, {0, rows}, [&] {
      return "each must be at least 0 and below " + std::to_string(rows) + ", the table's length";
    });
  } else if (call.positions.present) {
    constexpr int64_t limit = int64_t(1) << 31;
    check("positions", call.positions, {1 - limit, limit},
          [] { return "each must have a magnitude below 2**31"; });
  }
  if (const Array& cache = call.sides[kValues].out; cache.present) {
    const int64_t size = cache.shape[0] * (cache.axes == 4 ? cache.shape[1] : 1);
    check("slots", call.slots, {std::numeric_limits<int64_t>::min(), size},
          [&] { return "the cache has only " + std::to_string(size) + " slots"; });
  }
}

}  // namespace qknorm
