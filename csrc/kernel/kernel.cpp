// One worker's loop over its tasks. This file is compiled once for each instruction set.
#include <initializer_list>

#include "../runtime/tasks.h"
#include "cache.h"
#include "side.h"

namespace qknorm {
namespace {

template <class Format>
QKNORM_INLINE void prepare_angles(const Plan& plan, Tables<Format>& tables, const TokenIndex& index,
                                  int64_t count) {
  const Call& call = plan.call;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position =
        call.positions.present ? read_integer(call.positions, index.in(call.positions, i)) : 0;
    if (!call.cos.present) {
      tables.set_angles(i, std::int32_t(position));
      continue;
    }
    const auto row = [&](const Array& table) {
      if (!call.positions.present) return index.in(table, i);
      // Positions were checked, but another thread may have changed them since.
      const bool inside = position >= 0 && position < table.shape[0];
      return table.data + (inside ? position : 0) * table.strides[0];
    };
    tables.copy_angles(i, call.cos, row(call.cos), 0);
    tables.copy_angles(i, call.sin, row(call.sin), 1);
  }
}

template <class Format, bool Backward>
void run_task(const Plan& plan, int task, Tables<Format>& tables, SideWorker<Format, Backward>& q,
              SideWorker<Format, Backward>& k) {
  if (Backward) __builtin_memset(tables.sums(task, 0), 0, plan.sums.size);
  const int64_t begin = task * plan.task_tokens;
  int64_t left = plan.tokens - begin < plan.task_tokens ? plan.tokens - begin : plan.task_tokens;
  if (left <= 0) return;
  q.begin(task), k.begin(task);
  for (TokenIndex index(plan, begin); left > 0;) {
    int64_t count = left < plan.run ? left : plan.run;
    if (index.left_in_row() < count) count = index.left_in_row();
    if (plan.call.settings.rotary_dim) prepare_angles(plan, tables, index, count);
    q.run(index, count);
    if (plan.call.cache.slots.present) {
      each_slot_run(plan, index, count, [&](const SlotRun& run) {
        k.run(index, run.first, run.count, run.in(plan.call.sides[1].out));
        copy_values<Format::kItemSize>(plan, index, run);
      });
    } else {
      k.run(index, count);
    }
    index.advance(count), left -= count;
  }
  if (Backward) q.flush(), k.flush();
}

template <class Format, bool Backward>
void run_tasks(const Plan& plan, int worker) {
  Tables<Format> tables(plan, worker);
  if (plan.call.settings.kind == NormKind::layer) tables.mark_live_lanes();
  SideWorker<Format, Backward> q(plan, tables, 0), k(plan, tables, 1);
  for (int task; (task = next_task(plan, worker)) >= 0;) run_task(plan, task, tables, q, k);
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
