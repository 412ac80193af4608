// Positions and slots are values, which no signature holds. So they are checked at every call.
#pragma once

#include "call.h"

namespace qknorm {

// Throws std::invalid_argument.
void check_bounds(const Call& call);

}  // namespace qknorm
