// Reading NumPy arrays and PyTorch tensors in place, without linking against either.
#pragma once

#include <Python.h>

#include "../runtime/call.h"

namespace qknorm {

enum class Source { none, numpy, tensor, unreadable };

constexpr int kCpu = -1;

// What an `Array` does not say of the object that it describes.
struct Origin {
  Source source = Source::none;
  bool writable = true;
  int device = kCpu;  // or the index of a GPU, whose memory only Triton's kernels may touch
};

// Admits objects of exactly this type, which offers DLPack's C exchange API. False if it does not.
bool register_tensor_type(PyObject* type);

void register_numpy_type(PyObject* type);

// PyTorch can negate a view with a flag instead of in memory, and DLPack does not show the flag.
bool is_lazily_negated(PyObject* tensor);

bool requires_grad(PyObject* tensor);

// Describes `object`, which may be None. Anything but an array of a registered type, in this
// machine's byte order and on the CPU or a GPU, is unreadable. Never leaves a Python error set.
Origin read_array(PyObject* object, Array& array);

}  // namespace qknorm
