// The Python module qknorm._kernels._cpu. Its types are in _cpu.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "isa.h"
#include "job.h"
#include "recipes.h"
#include "signature.h"
#include "threads.h"
#include "xla.h"

namespace nb = nanobind;

namespace qknorm {
namespace {

constexpr int kOperands = 9;
// Handing the GIL over and waiting to get it back can take far longer than a smaller job.
constexpr int64_t kReleaseGilBytes = 32 << 10;

using Arrays = std::initializer_list<Array*>;

void expect_tuple(nb::handle tuple, std::size_t length) {
  if (!PyTuple_Check(tuple.ptr()) || std::size_t(PyTuple_GET_SIZE(tuple.ptr())) != length) {
    throw nb::type_error("the kernel needs a tuple of another length");
  }
}

bool read_all(Signature& signature, bool (Signature::*add)(PyObject*, Array&), nb::handle objects,
              Arrays arrays) {
  expect_tuple(objects, arrays.size());
  Py_ssize_t i = 0;
  for (Array* array : arrays) {
    if (!(signature.*add)(PyTuple_GET_ITEM(objects.ptr(), i++), *array)) return false;
  }
  return true;
}

bool read_operands(Signature& signature, nb::handle operands, Call& call) {
  auto& [q, k] = call.sides;
  return read_all(
      signature, &Signature::add_input, operands,
      {&q.x, &k.x, &q.weight, &k.weight, &q.bias, &k.bias, &call.positions, &call.cos, &call.sin});
}

// The recipe that came with the call, which is filed if it has options, or else the one on file.
std::shared_ptr<const Recipe> recipe_for(bool readable, const Signature& signature,
                                         nb::handle options, nb::handle given) {
  const bool has_options = PyTuple_Check(options.ptr());
  if (given.is_none()) {
    return readable && has_options ? find_recipe(signature.bytes(), options) : nullptr;
  }
  if (!readable) throw nb::type_error("the kernel got an array that it cannot read");
  auto recipe = std::make_shared<const Recipe>(given);
  if (has_options) file_recipe(signature.bytes(), options, recipe);
  return recipe;
}

nb::object allocate(const Recipe& recipe, Arrays arrays) {
  expect_tuple(recipe.makers, arrays.size());
  nb::object all = nb::steal(PyTuple_New(arrays.size()));
  if (!all.is_valid()) throw nb::python_error();
  Py_ssize_t i = 0;
  for (Array* array : arrays) {
    const nb::handle maker = PyTuple_GET_ITEM(recipe.makers.ptr(), i);
    nb::object made = maker.is_none() ? nb::none() : maker();
    bool writable;
    if (read_array(made.ptr(), *array, writable) == Source::unreadable) {
      throw nb::type_error("the kernel got an output that it cannot write");
    }
    PyTuple_SET_ITEM(all.ptr(), i++, made.release().ptr());
  }
  return all;
}

void execute(Job& job, int threads, bool fresh) {
  job.prepare(threads > 0 ? threads : default_threads(), fresh);
  if (job.bytes() < kReleaseGilBytes) return run_job(job);
  nb::gil_scoped_release released;
  run_job(job);
}

nb::object forward(nb::handle operands, nb::handle out, nb::handle options, int threads,
                   bool learning, nb::handle given) {
  Job job;
  auto& [q, k] = job.call().sides;
  Signature signature(learning);
  const bool fresh = out.is_none();
  const bool readable =
      read_operands(signature, operands, job.call()) &&
      (fresh || read_all(signature, &Signature::add_output, out, {&q.out, &k.out}));
  const auto recipe = recipe_for(readable, signature, options, given);
  if (!recipe) return nb::none();

  job.call().settings = recipe->settings;
  nb::object results = fresh ? allocate(*recipe, {&q.out, &k.out}) : nb::borrow(out);
  execute(job, threads, fresh);
  if (recipe->after.is_none()) return results;
  PyObject* arguments[1 + kOperands] = {results.ptr()};
  for (int i = 0; i < kOperands; ++i) arguments[1 + i] = PyTuple_GET_ITEM(operands.ptr(), i);
  PyObject* after = PyObject_Vectorcall(recipe->after.ptr(), arguments, 1 + kOperands, nullptr);
  if (!after) throw nb::python_error();
  return nb::steal(after);
}

nb::object backward(nb::handle operands, nb::handle upstream, nb::handle options, int threads,
                    nb::handle given) {
  Job job;
  auto& [q, k] = job.call().sides;
  Signature signature(false);
  signature.mark_backward();
  const bool readable = read_operands(signature, operands, job.call()) &&
                        read_all(signature, &Signature::add_input, upstream, {&q.dy, &k.dy});
  const auto recipe = recipe_for(readable, signature, options, given);
  if (!recipe) return nb::none();

  job.call().settings = recipe->settings;
  job.call().backward = true;
  nb::object gradients =
      allocate(*recipe, {&q.out, &k.out, &q.dweight, &k.dweight, &q.dbias, &k.dbias});
  q.x.present = q.out.present, k.x.present = k.out.present;
  execute(job, threads, true);
  return gradients;
}

bool can_read(const nb::tuple& objects) {
  Array array;
  for (nb::handle object : objects) {
    if (!Signature(false).add_input(object.ptr(), array)) return false;
  }
  return true;
}

}  // namespace
}  // namespace qknorm

NB_MODULE(_cpu, m) {
  using namespace qknorm;
  register_numpy_type(nb::module_::import_("numpy").attr("ndarray").ptr());
  const auto optional = nb::arg().none();
  m.def("forward", forward, nb::arg(), optional, optional, nb::arg(), nb::arg(), optional);
  m.def("backward", backward, nb::arg(), nb::arg(), optional, nb::arg(), optional);
  m.def("can_read", can_read);
  m.def("register_tensor_type", [](nb::handle type) { return register_tensor_type(type.ptr()); });
  m.def("xla_handler", []() -> nb::object {
    if (!xla_handler()) return nb::none();
    return nb::capsule(xla_handler());
  });
  m.def("supported_isas", supported_isas);
  m.def("select_isa", select_isa);
  m.def("selected_isa", selected_isa);
  m.def("share_openmp", share_openmp);
  m.def("default_threads", default_threads);
  m.def("uses_openmp", uses_openmp);
}
