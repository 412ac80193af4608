// Which worker takes which task.
//
// Each has an equal share of neighbouring tasks. But cores differ in speed, threads start late and
// page faults stall, so a worker that runs out takes from the far end of the others' shares.
#pragma once

#include "plan.h"

namespace qknorm {

// Once, before any worker starts.
void deal_tasks(const Plan& plan);

// Gives out each task once, and then -1.
int next_task(const Plan& plan, int worker);

}  // namespace qknorm
