// How tokens are cut into tasks, and which worker takes which.
//
// Each worker has an equal share of neighbouring tasks. But cores differ in speed, threads start
// late and page faults stall, so a worker that runs out takes from the far end of the others'
// shares.
#pragma once

#include "plan.h"

namespace qknorm {

// Sets the numbers of workers and of tasks.
void cut_into_tasks(Plan& plan, int64_t elements, int max_threads);

// Once the plan has its memory, and before any worker starts.
void deal_tasks(const Plan& plan);

// Gives out each task once, and then -1.
int next_task(const Plan& plan, int worker);

}  // namespace qknorm
