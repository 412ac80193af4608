// Running a job's workers in parallel.
#pragma once

#include "job.h"

namespace qknorm {

// From now on, use the OpenMP runtime of this loaded library, if it has one. A repaired wheel or a
// clang build brings its own, whose threads would spin on the cores that PyTorch's threads need.
void share_openmp(const char* library);

// OpenMP's setting for this thread, which follows OMP_NUM_THREADS and torch.set_num_threads.
int default_threads();

// Whether workers run on OpenMP's pool. If not, large jobs start threads of their own.
bool uses_openmp();

void run_job(const Job& job);

}  // namespace qknorm
