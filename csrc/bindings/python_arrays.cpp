#include "python_arrays.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

namespace nb = nanobind;

namespace qknorm {
namespace {

// The layout of DLPack 1.x's DLPackExchangeAPI, up to the one function used here. It describes a
// tensor in tens of nanoseconds, where `__dlpack__` takes microseconds.
struct ExchangeApi {
  std::uint32_t major, minor;
  const void* older;
  const void* unused[3];
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

constexpr int kFloat8E4M3 = 10, kFloat8E5M2 = 12;  // DLPack's codes

// The layout behind NumPy's `__array_struct__`. Unlike the buffer protocol, it admits bfloat16.
struct ArrayStruct {
  int two, axes;
  char kind;
  int item_size, flags;
  const Py_intptr_t *shape, *strides;
  void* data;
};
constexpr int kNativeByteOrder = 0x200, kWritable = 0x400;

struct TensorType {
  PyTypeObject* type;
  const ExchangeApi* api;
};
std::vector<TensorType> tensor_types;
PyTypeObject* numpy_type = nullptr;

DType float_of_size(int bytes) {
  return bytes == 2 ? DType::f16 : bytes == 4 ? DType::f32 : bytes == 8 ? DType::f64 : DType::other;
}

// Of the dtypes that ml_dtypes adds to NumPy. Each scalar type's name is read once.
DType added_dtype(nb::handle array) {
  static struct {
    const char* name;
    DType dtype;
    PyObject* scalar;
  } known[] = {{"bfloat16", DType::bf16, nullptr},
               {"float8_e4m3fn", DType::e4m3, nullptr},
               {"float8_e5m2", DType::e5m2, nullptr}};
  nb::object scalar = array.attr("dtype").attr("type");
  for (const auto& type : known) {
    if (scalar.ptr() == type.scalar) return type.dtype;
  }
  for (auto& type : known) {
    if (!type.scalar && nb::str(scalar.attr("__name__")).equal(nb::str(type.name))) {
      return type.scalar = scalar.inc_ref().ptr(), type.dtype;
    }
  }
  return DType::other;
}

bool read_numpy(nb::handle object, Array& array, bool& writable) {
  static PyObject* const name = PyUnicode_InternFromString("__array_struct__");
  const nb::object capsule = nb::steal(PyObject_GetAttr(object.ptr(), name));
  if (!capsule.is_valid()) return false;
  const auto* view = static_cast<const ArrayStruct*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if (!view || !(view->flags & kNativeByteOrder) || view->axes > kMaxAxes - 2) return false;
  array.data = static_cast<char*>(view->data);
  array.item_size = view->item_size;
  array.dtype = view->kind == 'i'                          ? DType::signed_int
                : view->kind == 'u'                        ? DType::unsigned_int
                : view->kind == 'f' && view->item_size > 1 ? float_of_size(view->item_size)
                                                           : added_dtype(object);
  array.axes = view->axes;
  for (int axis = 0; axis < view->axes; ++axis) {
    array.shape[axis] = view->shape[axis];
    array.strides[axis] = view->strides[axis];
  }
  writable = view->flags & kWritable;
  return true;
}

// A view of a storage that was freed has its offset for an address. No storage is 16 TB long, so
// most addresses need no look at the offset.
bool is_freed(nb::handle tensor, const Array& array) {
  const auto address = reinterpret_cast<std::uintptr_t>(array.data);
  if (address >> 44) return false;
  static PyObject* const name = PyUnicode_InternFromString("storage_offset");
  const nb::object offset = nb::steal(PyObject_CallMethodNoArgs(tensor.ptr(), name));
  return !offset.is_valid() || address == PyLong_AsSize_t(offset.ptr()) * array.item_size;
}

bool read_tensor(const ExchangeApi& api, PyObject* object, Array& array, int& device) {
  using Code = nb::dlpack::dtype_code;
  nb::dlpack::dltensor view;
  if (api.describe(object, &view) != 0) return false;
  const int type = view.device.device_type;
  const bool on_gpu = type == nb::device::cuda::value || type == nb::device::rocm::value;
  if (!(on_gpu || type == nb::device::cpu::value) || view.ndim > kMaxAxes - 2) return false;
  device = on_gpu ? view.device.device_id : kCpu;
  const Code code = Code(view.dtype.code);
  array.item_size = view.dtype.bits / 8;
  array.dtype = code == Code::Int                ? DType::signed_int
                : code == Code::UInt             ? DType::unsigned_int
                : code == Code::Float            ? float_of_size(array.item_size)
                : code == Code::Bfloat           ? DType::bf16
                : view.dtype.code == kFloat8E4M3 ? DType::e4m3
                : view.dtype.code == kFloat8E5M2 ? DType::e5m2
                                                 : DType::other;
  array.axes = view.ndim;
  bool empty = false;
  for (int axis = 0; axis < view.ndim; ++axis) {
    array.shape[axis] = view.shape[axis];
    array.strides[axis] = view.strides[axis] * array.item_size;
    empty |= view.shape[axis] == 0;
  }
  array.data = static_cast<char*>(view.data) + view.byte_offset;
  // PyTorch has tensors with a shape but no memory, such as its all-zero ones.
  return array.item_size > 0 && (empty || !is_freed(object, array));
}

}  // namespace

bool register_tensor_type(PyObject* type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* name = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return false;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (api->major != 1 || !api->describe) return false;
  Py_INCREF(type);
  tensor_types.push_back({reinterpret_cast<PyTypeObject*>(type), api});
  return true;
}

void register_numpy_type(PyObject* type) {
  Py_INCREF(type);
  numpy_type = reinterpret_cast<PyTypeObject*>(type);
}

bool is_lazily_negated(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("is_neg");
  const nb::object answer = nb::steal(PyObject_CallMethodNoArgs(tensor, name));
  if (!answer.is_valid()) PyErr_Clear();
  return answer.ptr() != Py_False;
}

bool requires_grad(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  const nb::object answer = nb::steal(PyObject_GetAttr(tensor, name));
  if (!answer.is_valid()) PyErr_Clear();
  return answer.ptr() != Py_False;
}

Origin read_array(PyObject* object, Array& array) {
  array.present = object != Py_None;
  if (!array.present) return {};
  Origin origin{Source::unreadable};
  if (Py_TYPE(object) == numpy_type && read_numpy(object, array, origin.writable)) {
    origin.source = Source::numpy;
  }
  for (const TensorType& known : tensor_types) {
    if (Py_TYPE(object) == known.type && read_tensor(*known.api, object, array, origin.device)) {
      origin.source = Source::tensor;
    }
  }
  if (origin.source == Source::unreadable) PyErr_Clear();
  return array.dtype == DType::other ? Origin{Source::unreadable} : origin;
}

}  // namespace qknorm
