// All that validation can learn from a call's arrays: each one's framework, device, dtype, shape,
// strides and flags, and how far each output is from any array whose memory it may share. A GPU's
// launch also depends on each address's remainder by 16.
#pragma once

#include <string_view>

#include "python_arrays.h"

namespace qknorm {

class Signature {
 public:
  static constexpr int kMostInputs = 11, kMostOutputs = 8;

  // With `grad_enabled`, whether each tensor requires a gradient counts too.
  explicit Signature(bool grad_enabled) : grad_enabled_(grad_enabled) {}

  void mark_backward() { words_[length_++] = -1; }

  // Each describes `object` in `array`, or returns false if the kernel cannot read it.
  bool add_input(PyObject* object, Array& array);
  bool add_output(PyObject* object, Array& array);

  bool has_gpu_memory() const { return on_gpu_; }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_), length_ * sizeof *words_};
  }

 private:
  static constexpr int kMostArrays = kMostInputs + kMostOutputs;
  struct Span {
    std::intptr_t data, begin, end;
  };

  const bool grad_enabled_;
  bool on_gpu_ = false;
  int arrays_ = 0;
  std::size_t length_ = 0;
  Span spans_[kMostArrays];
  int64_t words_[1 + kMostArrays * (1 + 2 * kMaxAxes + 2 * kMostOutputs)];
};

}  // namespace qknorm
