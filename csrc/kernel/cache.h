// Where a token's key and value go in a paged cache, and the copy of the values.
#pragma once

#include "../runtime/integers.h"
#include "memory.h"
#include "token_index.h"

namespace qknorm {
namespace {

// Neighbouring tokens whose slots are neighbours in one block.
struct SlotRun {
  int64_t first, count;  // of the tokens in hand
  int64_t block, place;

  char* in(const Array& cache) const {
    return cache.data + block * cache.strides[0] + place * cache.strides[1];
  }
};

// Slots were checked, but another thread may have changed them since, so each is looked at again.
template <class Visit>
void each_slot_run(const Plan& plan, const TokenIndex& index, int64_t first, int64_t end,
                   Visit visit) {
  const Array &slots = plan.call.slots, &cache = plan.call.sides[kValues].out;
  const int64_t block_size = cache.shape[1], size = cache.shape[0] * block_size;
  const auto slot_of = [&](int64_t i) { return read_integer(slots, index.in(slots, i)); };
  for (int64_t i = first, n; i < end; i += n) {
    const int64_t slot = slot_of(i);
    n = 1;
    if (slot < 0 || slot >= size) continue;
    const int64_t place = slot % block_size;
    while (i + n < end && place + n < block_size && slot_of(i + n) == slot + n) ++n;
    visit(SlotRun{i, n, slot / block_size, place});
  }
}

template <int ItemSize>
void copy_values(const Plan& plan, const TokenIndex& index, const SlotRun& run) {
  const Array &v = plan.call.sides[kValues].x, &values = plan.call.sides[kValues].out;
  const int64_t *from_step = v.strides + v.axes - 3, *to_step = values.strides + 1;
  const int64_t heads = values.shape[2], dim = values.shape[3];
  const char* from = index.in(v, run.first);
  char* to = run.in(values);
  const bool adjacent = from_step[2] == ItemSize && to_step[2] == ItemSize;
  const bool stream = plan.stores[kValues] != Stores::cached;
  const int64_t row = dim * ItemSize;
  const int64_t together = adjacent && from_step[1] == row && to_step[1] == row ? heads : 1;
  for (int64_t t = 0; t < run.count; ++t, to += to_step[0], from += from_step[0]) {
    for (int64_t h = 0; h < heads; h += together) {
      char* target = to + h * to_step[1];
      const char* source = from + h * from_step[1];
      adjacent ? copy_bytes(target, source, together * row, stream, source, from_step[0])
               : copy_strided<ItemSize>(target, to_step[2], source, from_step[2], dim);
    }
  }
}

}  // namespace
}  // namespace qknorm
