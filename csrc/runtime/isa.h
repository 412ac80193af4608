// Which build of the kernel runs.
#pragma once

#include <string>
#include <vector>

#include "plan.h"

namespace qknorm {

// The instruction sets that this CPU can run, best first.
std::vector<std::string> supported_isas();

// Throws std::invalid_argument unless `name` is one of them.
void select_isa(const std::string& name);

const char* selected_isa();
const Kernel& selected_kernel();
bool staging_pays();

}  // namespace qknorm
