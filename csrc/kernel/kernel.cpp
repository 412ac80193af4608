// One worker's loop over its tasks. This file is compiled once for each instruction set.
#include <initializer_list>

#include "../runtime/tasks.h"
#include "cache.h"
#include "side.h"

namespace qknorm {
namespace {

// Returns a bit for each token, which is set if the two channels of some pair differ in angle.
template <class Format>
QKNORM_INLINE std::uint64_t prepare_angles(const Plan& plan, Tables<Format>& tables,
                                           const TokenIndex& index, int64_t count) {
  const Call& call = plan.call;
  const Array& positions = call.positions;
  std::uint64_t unequal = 0;
  for (int64_t i = 0; i < count; ++i) {
    const char* at = positions.present ? index.in(positions, i) : nullptr;
    const int64_t position = at ? read_integer(positions, at) : 0;
    if (!call.cos.present) {
      tables.set_angles(i, std::int32_t(position), 0);
      for (int64_t axis = 1; axis < positions.shape[plan.token_axes]; ++axis) {
        const int64_t own = read_integer(positions, at + axis * positions.strides[plan.token_axes]);
        if (own != position) tables.set_angles(i, std::int32_t(own), axis);
      }
      continue;
    }
    const auto copy = [&](const Array& table, int part) {
      // Positions were checked, but another thread may have changed them since.
      const int64_t row = position >= 0 && position < table.shape[0] ? position : 0;
      const char* from = at ? table.data + row * table.strides[0] : index.in(table, i);
      unequal |= std::uint64_t(!tables.copy_angles(i, table, from, part)) << i;
    };
    copy(call.cos, 0), copy(call.sin, 1);
  }
  return unequal;
}

template <class Format, bool Backward>
void run_task(const Plan& plan, int task, Tables<Format>& tables,
              SideWorker<Format, Backward> (&sides)[3]) {
  auto& [q, k, v] = sides;
  if (Backward) __builtin_memset(tables.sums(task, 0), 0, plan.sums.size);
  const int64_t begin = task * plan.task_tokens;
  int64_t left = plan.tokens - begin < plan.task_tokens ? plan.tokens - begin : plan.task_tokens;
  if (left <= 0) return;
  const bool rotates = plan.call.settings.rotary_dim != 0;
  q.begin(task), k.begin(task);
  for (TokenIndex index(plan, begin); left > 0;) {
    int64_t count = left < plan.run ? left : plan.run;
    if (index.left_in_row() < count) count = index.left_in_row();
    const auto unequal = rotates ? prepare_angles(plan, tables, index, count) : 0;
    for (int64_t first = 0, end = count; first < count; first = end) {
      if (plan.full_table) {
        const bool differs = unequal >> first & 1;
        for (end = first + 1; end < count && (unequal >> end & 1) == differs;) ++end;
        for (auto* side : {&q, &k}) side->choose_code(differs ? tables.to_second() : 0);
      }
      q.run(index, first, end - first);
      if (Backward || !plan.call.slots.present) {
        k.run(index, first, end - first);
        continue;
      }
      each_slot_run(plan, index, first, end, [&](const SlotRun& run) {
        for (int which : {kKeys, kValues}) {
          which == kValues&& plan.copies_values
              ? copy_values<Format::kItemSize>(plan, index, run)
              : sides[which].run(index, run.first, run.count, run.in(plan.call.sides[which].out));
        }
      });
    }
    index.advance(count), left -= count;
  }
  if (Backward) q.flush(), k.flush();
}

template <class Format, bool Backward>
void run_tasks(const Plan& plan, int worker) {
  Tables<Format> tables(plan, worker);
  if (plan.call.settings.axes) tables.mark_axes();
  SideWorker<Format, Backward> sides[]{{plan, tables, 0}, {plan, tables, 1}, {plan, tables, 2}};
  for (int task; (task = next_task(plan, worker)) >= 0;) run_task(plan, task, tables, sides);
  finish_streaming();
}

template <class Use>
void with_format(DType dtype, Use use) {
  if (dtype == DType::f32) use(Wide<float>{});
  if (dtype == DType::f64) use(Wide<double>{});
  if (dtype == DType::f16) use(Float16{});
  if (dtype == DType::bf16) use(BFloat16{});
}

void run(const Plan& plan, int worker) {
  with_format(plan.dtype, [&](auto format) {
    plan.call.backward ? run_tasks<decltype(format), true>(plan, worker)
                       : run_tasks<decltype(format), false>(plan, worker);
  });
}

void finish(const Plan& plan) {
  with_format(plan.dtype, [&](auto format) {
    const Tables<decltype(format)> tables(plan, 0);
    for (int which : {0, 1}) {
      const Side& side = plan.call.sides[which];
      const Scratch::PerSide& at = plan.scratch.sides[which];
      const GradientSums::PerSide& sums = plan.sums.sides[which];
      tables.write_gradient(side.dweight, at.dweight, sums.dweight, scale_of(plan, which));
      tables.write_gradient(side.dbias, at.dbias, sums.dbias, scale_of(plan, which));
    }
  });
}

}  // namespace

extern const Kernel QKNORM_KERNEL = {run, finish};

}  // namespace qknorm
