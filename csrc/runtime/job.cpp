#include "job.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "isa.h"
#include "pages.h"
#include "positions.h"
#include "scratch.h"
#include "sizes.h"
#include "tasks.h"

namespace qknorm {
namespace {

// Smaller results are worth keeping in the cache for whatever reads them next. The backward pass
// reads twice as much, and so fills the cache at half this size.
constexpr int64_t kStreamingBytes = 8 << 20;
// The angles of a run stay in the first-level cache. Going by head, longer reads matter more.
constexpr int64_t kRunTokens = 16, kRunTokensByHead = 32, kLongestRunHead = 512;

void insert_axis(Array& array, int axis) {
  for (int i = array.axes++; i > axis; --i) {
    array.shape[i] = array.shape[i - 1];
    array.strides[i] = array.strides[i - 1];
  }
  array.shape[axis] = 1;
  array.strides[axis] = 0;
}

void check_positions(const Array& positions, const char* at, int axis) {
  if (axis < positions.axes) {
    for (int64_t i = 0; i < positions.shape[axis]; ++i) {
      check_positions(positions, at + i * positions.strides[axis], axis + 1);
      if (positions.strides[axis] == 0) break;  // a broadcast axis may be of any length
    }
    return;
  }
  constexpr int64_t limit = int64_t(1) << 31;
  const bool is_signed = positions.dtype == DType::signed_int;
  const int64_t p = read_position(positions, at);
  if (p < limit && p > (is_signed ? -limit : -1)) return;
  throw std::invalid_argument("positions holds " +
                              (is_signed ? std::to_string(p) : std::to_string(std::uint64_t(p))) +
                              ", but each must have a magnitude below 2**31");
}

// Gives `array` the token axes of `like` that are longer than 1, or one of length 1 if none is.
// Missing axes and those of length 1 are broadcast. The last `trailing` axes stay as they are.
void align_token_axes(Array& array, int trailing, const int64_t* like, int like_axes) {
  if (!array.present) return;
  while (array.axes < like_axes + trailing) insert_axis(array, 0);
  int kept = 0;
  for (int axis = 0; axis < array.axes; ++axis) {
    if (axis < like_axes && like[axis] == 1) continue;
    const bool broadcast = axis < like_axes && array.shape[axis] == 1;
    array.strides[kept] = broadcast ? 0 : array.strides[axis];
    array.shape[kept++] = array.shape[axis];
  }
  array.axes = kept;
  if (kept == trailing) insert_axis(array, 0);
}

// [d], [H, d] or [H * d] becomes [1 or H, d].
void as_rows(Array& weight, int64_t head_dim) {
  if (!weight.present || weight.axes == 2) return;
  insert_axis(weight, 0);
  weight.shape[0] = weight.shape[1] / head_dim;
  weight.shape[1] = head_dim;
  weight.strides[0] = head_dim * weight.strides[1];
}

void standardise(Plan& plan) {
  Call& call = plan.call;
  const Array& x = call.sides[call.sides[0].x.present ? 0 : 1].x;
  const int leading = x.axes - (call.settings.has_head_axis ? 2 : 1);
  int64_t shape[kMaxAxes];
  std::copy_n(x.shape, leading, shape);
  plan.dtype = x.dtype;
  plan.head_dim = x.shape[x.axes - 1];

  for (Side& side : call.sides) {
    for (Array* array : {&side.x, &side.out, &side.dy}) {
      if (array->present && !call.settings.has_head_axis) insert_axis(*array, array->axes - 1);
      align_token_axes(*array, 2, shape, leading);
    }
    for (Array* array : {&side.weight, &side.bias, &side.dweight, &side.dbias}) {
      as_rows(*array, plan.head_dim);
    }
  }
  align_token_axes(call.positions, 0, shape, leading);
  align_token_axes(call.cos, 1, shape, leading);
  align_token_axes(call.sin, 1, shape, leading);

  plan.token_axes = x.axes - 2;
  plan.tokens = 1;
  for (int axis = 0; axis < plan.token_axes; ++axis) {
    plan.tokens *= plan.token_shape[axis] = x.shape[axis];
  }
}

// In a transposed [B, H, T, d] input a token's heads lie far apart, often by a power of two, where
// they compete for one set of the cache. Taking a few tokens of one head reads memory in order.
bool goes_by_head(const Plan& plan) {
  const int heads = plan.token_axes;
  bool transposed = false;
  for (const Side& side : plan.call.sides) {
    if (!side.x.present) continue;
    for (const Array* array : {&side.x, &side.out, &side.dy}) {
      if (array->present && array->strides[heads + 1] != array->item_size) return false;
    }
    transposed |=
        heads_of(side) > 1 && std::abs(side.x.strides[heads - 1]) < std::abs(side.x.strides[heads]);
  }
  const bool fits = plan.slots <= kLongestRunHead && plan.token_shape[heads - 1] >= kRunTokens;
  return transposed && fits && !plan.call.settings.whole_projection;
}

// Streaming needs every store to fill its cache line, and gains nothing on lines just read.
bool can_stream(const Plan& plan, const Side& side) {
  const Array& out = side.out;
  if (out.data == side.x.data || out.strides[out.axes - 1] != out.item_size) return false;
  int64_t offsets = reinterpret_cast<std::intptr_t>(out.data) | plan.head_dim * out.item_size |
                    plan.call.settings.rotary_dim / 2 * out.item_size;
  for (int axis = 0; axis + 1 < out.axes; ++axis) offsets |= out.strides[axis];
  return offsets % kCacheLine == 0;
}

}  // namespace

void Job::prepare(int max_threads, bool fresh) {
  Call& call = plan_.call;
  if (call.positions.present) check_positions(call.positions, call.positions.data, 0);
  standardise(plan_);
  if (call.positions.present) {
    frequencies_ = FrequencyTable::of(call.settings);
    plan_.frequencies = frequencies_->view();
  }

  const int64_t per_head = plan_.tokens * plan_.head_dim;
  const int64_t elements = per_head * (heads_of(call.sides[0]) + heads_of(call.sides[1]));
  bytes_ = elements * (plan_.dtype == DType::f64 ? 8 : plan_.dtype == DType::f32 ? 4 : 2);
  if (elements == 0) plan_.tokens = 0;

  const int64_t rotated = call.settings.rotary_dim;
  plan_.slots = round_up(rotated, kWidestChunk) + round_up(plan_.head_dim - rotated, kWidestChunk);
  plan_.by_head = goes_by_head(plan_);
  plan_.run = rotated && plan_.slots > kLongestRunHead ? 1 : kRunTokens;
  if (plan_.by_head) plan_.run = kRunTokensByHead;
  plan_.scratch = lay_out_scratch(plan_);
  plan_.sums = lay_out_sums(plan_);
  cut_into_tasks(plan_, elements, max_threads);
  memory_.reset(
      new char[plan_.workers * plan_.scratch.size + plan_.tasks * plan_.sums.size + kCacheLine]);
  plan_.memory = memory_.get() + (-reinterpret_cast<std::uintptr_t>(memory_.get()) % kCacheLine);
  kernel_ = &selected_kernel();
  deal_tasks(plan_);

  for (int which : {0, 1}) {
    const Side& side = call.sides[which];
    plan_.stream[which] = false;
    if (!side.x.present || bytes_ * (1 + call.backward) < kStreamingBytes) continue;
    const int64_t size = per_head * heads_of(side) * side.out.item_size;
    // The system clears a new page through the cache, where ordinary stores then find it.
    const bool new_pages = fresh && request_huge_pages(side.out.data, size);
    plan_.stream[which] = !new_pages && can_stream(plan_, side);
  }
}

}  // namespace qknorm
