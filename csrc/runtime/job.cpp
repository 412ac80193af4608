#include "job.h"

#include <algorithm>
#include <cstdlib>

#include "bounds.h"
#include "isa.h"
#include "pages.h"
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
// A batch stays in the first-level cache between its passes, beside its results and the next one.
constexpr int64_t kBatchBytes = 8 << 10, kLongestBatchHead = 1024;

void insert_axis(Array& array, int axis) {
  for (int i = array.axes++; i > axis; --i) {
    array.shape[i] = array.shape[i - 1];
    array.strides[i] = array.strides[i - 1];
  }
  array.shape[axis] = 1;
  array.strides[axis] = 0;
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
  const int axes = x.axes;

  for (Side& side : call.sides) {
    const bool paged = call.slots.present && &side != call.sides;
    if (paged && side.out.axes == 3) insert_axis(side.out, 0);
    for (Array* array : {&side.x, &side.out, &side.dy}) {
      if (paged && array == &side.out) continue;
      if (array->present && !call.settings.has_head_axis) insert_axis(*array, array->axes - 1);
      align_token_axes(*array, 2, shape, leading);
    }
    for (Array* array : {&side.weight, &side.bias, &side.dweight, &side.dbias}) {
      as_rows(*array, plan.head_dim);
    }
  }
  if (Array& positions = call.positions; positions.present) {
    if (!call.settings.axes) insert_axis(positions, 0);
    for (int64_t* sizes : {positions.shape, positions.strides}) {
      std::rotate(sizes, sizes + 1, sizes + positions.axes);
    }
    align_token_axes(positions, 1, shape, leading);
  }
  plan.angle_heads = 1;
  plan.full_table =
      call.cos.present && call.cos.shape[call.cos.axes - 1] == call.settings.rotary_dim;
  for (Array* table : {&call.cos, &call.sin}) {
    if (!table->present) continue;
    if (table->axes < axes) insert_axis(*table, table->axes - 1);
    if (!call.positions.present) align_token_axes(*table, 2, shape, leading);
    plan.angle_heads = table->shape[table->axes - 2];
  }
  align_token_axes(call.slots, 0, shape, leading);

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
    if (is_float8(side.out) || settings_of(plan.call, &side - plan.call.sides).whole_projection) {
      return false;
    }
    for (const Array* array : {&side.x, &side.out, &side.dy}) {
      if (array->present && array->strides[array->axes - 1] != array->item_size) return false;
    }
    transposed |=
        heads_of(side) > 1 && std::abs(side.x.strides[heads - 1]) < std::abs(side.x.strides[heads]);
  }
  const bool fits = plan.slots <= kLongestRunHead && plan.token_shape[heads - 1] >= kRunTokens;
  return transposed && fits && plan.angle_heads == 1;
}

BatchShape batch_shape(const Plan& plan, int which) {
  const Side& side = plan.call.sides[which];
  const int64_t line = plan.by_head ? plan.run : heads_of(side), dim = dim_of(side);
  if (heads_of(side) == 0) return {};
  const bool together = settings_of(plan.call, which).whole_projection;
  const bool is_long = dim > kLongestBatchHead || (together && line > kMostBatchHeads);
  const int64_t fit = kBatchBytes / dim / side.x.item_size / (1 + plan.call.backward);
  // Heads too wide to be compiled in need more company, to pay for starting on each chunk.
  const int64_t fewest = is_long ? 1 : dim > 256 ? 8 : 4;
  const int64_t wanted = std::clamp(fit, fewest, kMostBatchHeads / 2);  // rounding may double it
  const int64_t pieces = together ? 1 : std::max<int64_t>(1, (line + wanted / 2) / wanted);
  return {std::max<int64_t>(1, (wanted + line / 2) / line), divide_up(line, pieces), is_long};
}

// For a large result. Streaming gains nothing on lines just read, and needs each line filled at
// once.
Stores stores_for(const Plan& plan, int which) {
  const Array &x = plan.call.sides[which].x, &out = plan.call.sides[which].out;
  if (out.data == x.data || out.strides[out.axes - 1] != out.item_size) return Stores::cached;
  if (which == kValues && plan.copies_values) return Stores::streamed;
  const Settings& s = settings_of(plan.call, which);
  const int64_t part = s.interleaved ? s.rotary_dim : s.rotary_dim / 2, dim = x.shape[x.axes - 1];
  int64_t offsets = reinterpret_cast<std::intptr_t>(out.data) | (dim | part) * out.item_size;
  for (int axis = 0; axis + 1 < out.axes; ++axis) offsets |= out.strides[axis];
  if (offsets % kCacheLine == 0) return Stores::streamed;
  const int line = out.axes - (plan.by_head ? 3 : 2);
  const bool adjacent = out.shape[line] == 1 || out.strides[line] == dim * out.item_size;
  const bool can_stage = !plan.batches[which].is_long;
  return can_stage && adjacent && staging_pays() ? Stores::staged : Stores::cached;
}

void choose_stores(Plan& plan, int64_t bytes, bool fresh) {
  const Call& call = plan.call;
  plan.is_large = bytes * (1 + call.backward) >= kStreamingBytes;
  for (int which : {0, 1, 2}) {
    const Side& side = call.sides[which];
    plan.stores[which] = is_float8(side.out) ? Stores::rounded : Stores::cached;
    if (!plan.is_large || !side.x.present || is_float8(side.out)) continue;
    const int64_t size = plan.tokens * heads_of(side) * plan.head_dim * side.out.item_size;
    const bool paged = call.slots.present && which > 0;
    // The system clears a new page through the cache, where ordinary stores then find it.
    if (fresh && !paged && request_huge_pages(side.out.data, size)) continue;
    plan.stores[which] = stores_for(plan, which);
  }
}

}  // namespace

void Job::prepare(int max_threads, bool fresh) {
  Call& call = plan_.call;
  check_bounds(call);
  standardise(plan_);
  plan_.frequencies = {};
  if (call.positions.present && !call.cos.present) {
    frequencies_ = FrequencyTable::of(call.settings);
    plan_.frequencies = frequencies_->view();
  }

  int64_t elements = 0;
  for (const Side& side : call.sides) elements += plan_.tokens * heads_of(side) * dim_of(side);
  bytes_ = elements * (plan_.dtype == DType::f64 ? 8 : plan_.dtype == DType::f32 ? 4 : 2);
  if (elements == 0) plan_.tokens = 0;

  const int64_t rotated = call.settings.rotary_dim;
  plan_.slots = round_up(rotated, kWidestChunk) + round_up(plan_.head_dim - rotated, kWidestChunk);
  const Side& values = call.sides[kValues];
  plan_.slots = std::max(plan_.slots, round_up(dim_of(values), kWidestChunk));
  plan_.copies_values = call.value_settings.kind == NormKind::none && !is_float8(values.out);
  plan_.by_head = goes_by_head(plan_);
  plan_.run = rotated && plan_.angle_heads * plan_.slots > kLongestRunHead ? 1 : kRunTokens;
  if (plan_.by_head) plan_.run = kRunTokensByHead;
  for (int which : {0, 1, 2}) plan_.batches[which] = batch_shape(plan_, which);
  choose_stores(plan_, bytes_, fresh);
  plan_.scratch = lay_out_scratch(plan_);
  plan_.sums = lay_out_sums(plan_);
  cut_into_tasks(plan_, elements, max_threads);
  memory_.reset(
      new char[plan_.workers * plan_.scratch.size + plan_.tasks * plan_.sums.size + kCacheLine]);
  plan_.memory = memory_.get() + (-reinterpret_cast<std::uintptr_t>(memory_.get()) % kCacheLine);
  kernel_ = &selected_kernel();
  deal_tasks(plan_);
  if (plan_.workers > 1) std::fegetenv(&environment_);
}

// Each thread has its own flush-to-zero mode, and a token's bits must not depend on which takes it.
void Job::run(int worker) const {
  if (plan_.workers == 1) return kernel_->run(plan_, worker);
  std::fenv_t own;
  std::fegetenv(&own);
  std::fesetenv(&environment_);
  kernel_->run(plan_, worker);
  std::fesetenv(&own);
}

}  // namespace qknorm
