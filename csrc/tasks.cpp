#include "tasks.h"

#include <atomic>
#include <new>

namespace qknorm {
namespace {

struct alignas(8) Range {
  int begin, end;
};
using Share = std::atomic<Range>;

Share* share_of(const Plan& plan, int worker) {
  return reinterpret_cast<Share*>(plan.memory + worker * plan.scratch.size + plan.scratch.share);
}

}  // namespace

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
