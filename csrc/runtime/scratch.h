// Where things lie in a job's working memory. Both throw std::bad_alloc for a size past all reason.
#pragma once

#include "plan.h"

namespace qknorm {

Scratch lay_out_scratch(const Plan& plan);
GradientSums lay_out_sums(const Plan& plan);

}  // namespace qknorm
