// Arithmetic on a plan's sizes.
#pragma once

#include "plan.h"

namespace qknorm {
namespace {

inline int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }
inline int64_t round_up(int64_t n, int64_t multiple) { return divide_up(n, multiple) * multiple; }

inline int64_t heads_of(const Side& side) {
  return side.x.present ? side.x.shape[side.x.axes - 2] : 0;
}

inline int64_t dim_of(const Side& side) {
  return side.x.present ? side.x.shape[side.x.axes - 1] : 0;
}

inline const Settings& settings_of(const Call& call, int side) {
  return side == kValues ? call.value_settings : call.settings;
}

inline bool is_float8(const Array& array) { return array.present && array.item_size == 1; }

}  // namespace
}  // namespace qknorm
