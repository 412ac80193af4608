#include "tasks.h"

#include <algorithm>
#include <atomic>
#include <new>

#include "sizes.h"

namespace qknorm {
namespace {

// Below this many elements each, waking another thread costs more than it saves.
constexpr int64_t kElementsPerWorker = 16 << 10;
// Tasks are small, so that workers finish together, but not so small that starting one counts.
constexpr int64_t kElementsPerTask = 64 << 10, kTasksPerWorker = 64;
// Each task's sums of weight gradients must be cleared, kept and added up.
constexpr int64_t kElementsPerSumByte = 32, kSumBytes = 512 << 10;

struct alignas(8) Range {
  int begin, end;
};
using Share = std::atomic<Range>;

Share* share_of(const Plan& plan, int worker) {
  return reinterpret_cast<Share*>(plan.memory + worker * plan.scratch.size + plan.scratch.share);
}

}  // namespace

void cut_into_tasks(Plan& plan, int64_t elements, int max_threads) {
  const int64_t workers = std::max<int64_t>(
      1, std::min<int64_t>({max_threads, plan.tokens, elements / kElementsPerWorker}));
  const int64_t smallest = std::max(kElementsPerTask, kElementsPerSumByte * plan.sums.size);
  const int64_t tasks = std::min({elements / smallest, workers * kTasksPerWorker,
                                  kSumBytes / (1 + plan.sums.size), plan.tokens / plan.run});
  const bool shared = workers > 1 && tasks >= 4 * workers;
  plan.workers = int(workers);
  plan.task_tokens =
      shared ? round_up(divide_up(plan.tokens, tasks), plan.run) : divide_up(plan.tokens, workers);
  plan.tasks = int(shared ? divide_up(plan.tokens, plan.task_tokens) : workers);
}

void deal_tasks(const Plan& plan) {
  const auto first = [&](int64_t worker) { return int(plan.tasks * worker / plan.workers); };
  for (int worker = 0; worker < plan.workers; ++worker) {
    new (share_of(plan, worker)) Share({first(worker), first(worker + 1)});
  }
}

int next_task(const Plan& plan, int worker) {
  Share& own = *share_of(plan, worker);
  for (Range r = own; r.begin < r.end;) {
    if (own.compare_exchange_weak(r, {r.begin + 1, r.end})) return r.begin;
  }
  // Looking at the other shares would cost a small job more than it could gain.
  for (int i = 1; i < plan.workers && plan.tasks > plan.workers; ++i) {
    Share& other = *share_of(plan, (worker + i) % plan.workers);
    for (Range r = other; r.begin < r.end;) {
      if (other.compare_exchange_weak(r, {r.begin, r.end - 1})) return r.end - 1;
    }
  }
  return -1;
}

}  // namespace qknorm
