#include "signature.h"

namespace qknorm {

bool Signature::add_input(PyObject* object, Array& array) {
  const auto [source, writable, device] = read_array(object, array);
  if (source == Source::unreadable) return false;
  Span& span = spans_[arrays_++] = {};
  if (!array.present) return words_[length_++] = 0, true;

  const bool tensor = source == Source::tensor;
  if (tensor && is_lazily_negated(object)) return false;
  const bool needs_gradient = grad_enabled_ && tensor && requires_grad(object);
  on_gpu_ |= device != kCpu;
  span.data = span.begin = reinterpret_cast<std::intptr_t>(array.data);
  words_[length_++] = int(source) | writable << 4 | needs_gradient << 5 | int(array.dtype) << 8 |
                      array.item_size << 16 | array.axes << 24 | int64_t(span.data & 15) << 32 |
                      int64_t(device - kCpu) << 40;
  span.end = span.begin + array.item_size;
  for (int axis = 0; axis < array.axes; ++axis) {
    words_[length_++] = array.shape[axis], words_[length_++] = array.strides[axis];
    const int64_t reach = (array.shape[axis] - 1) * array.strides[axis];
    (reach < 0 ? span.begin : span.end) += reach;
  }
  return true;
}

bool Signature::add_output(PyObject* object, Array& array) {
  if (!add_input(object, array)) return false;
  if (!array.present) return true;
  const Span& span = spans_[arrays_ - 1];
  for (int other = 0; other < arrays_ - 1; ++other) {
    if (span.begin < spans_[other].end && spans_[other].begin < span.end) {
      words_[length_++] = -1 - other, words_[length_++] = span.data - spans_[other].data;
    }
  }
  return true;
}

}  // namespace qknorm
