// Where a token lies in each array.
#pragma once

#include "../runtime/plan.h"
#include "vector.h"

namespace qknorm {
namespace {

// Counts through the token axes, last axis fastest.
class TokenIndex {
 public:
  TokenIndex(const Plan& plan, int64_t token) : plan_(plan) {
    for (int axis = plan.token_axes - 1; axis >= 0; --axis) {
      index_[axis] = token % plan.token_shape[axis];
      token /= plan.token_shape[axis];
    }
  }

  // How many tokens the last axis still has, this one included.
  int64_t left_in_row() const {
    return plan_.token_shape[plan_.token_axes - 1] - index_[plan_.token_axes - 1];
  }

  QKNORM_INLINE void advance(int64_t count) {
    for (int axis = plan_.token_axes - 1; axis >= 0; --axis, count = 1) {
      if ((index_[axis] += count) < plan_.token_shape[axis]) return;
      index_[axis] = 0;
    }
  }

  // This token, or one that comes `later` along the last axis.
  QKNORM_INLINE char* in(const Array& array, int64_t later = 0) const {
    char* at = array.data + later * array.strides[plan_.token_axes - 1];
    for (int axis = 0; axis < plan_.token_axes; ++axis) at += index_[axis] * array.strides[axis];
    return at;
  }

 private:
  const Plan& plan_;
  int64_t index_[kMaxAxes];
};

}  // namespace
}  // namespace qknorm
