// A call made ready to run: checked, put in standard form, cut into tasks and given memory.
#pragma once

#include <cfenv>
#include <memory>

#include "frequencies.h"
#include "plan.h"

namespace qknorm {

class Job {
 public:
  Job() {}  // not `= default`, which would let value-initialisation clear 20 KB of arrays

  Call& call() { return plan_.call; }

  // Follows filling in `call()`. `fresh` says that the outputs were just allocated. Whatever can
  // fail does so here, before anything is written: std::invalid_argument or std::bad_alloc.
  void prepare(int max_threads, bool fresh);

  // Run each worker once, in any order and on any threads, and then finish.
  int workers() const { return plan_.workers; }
  void run(int worker) const;
  void finish() const {
    if (plan_.call.backward) kernel_->finish(plan_);
  }

  // The bytes of q, k and v.
  int64_t bytes() const { return bytes_; }

 private:
  Plan plan_;
  const Kernel* kernel_;
  int64_t bytes_;
  std::fenv_t environment_;  // the caller's
  std::shared_ptr<const FrequencyTable> frequencies_;
  std::unique_ptr<char[]> memory_;
};

}  // namespace qknorm
