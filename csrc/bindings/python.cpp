// The Python module qknorm._kernels._cpu. Its types are in _cpu.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../runtime/isa.h"
#include "../runtime/job.h"
#include "../runtime/threads.h"
#include "call_cache.h"
#include "shutdown.h"
#include "signature.h"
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

nb::object call_python(nb::handle function, PyObject* const* arguments, std::size_t count) {
  PyObject* result =
      outliving_python(PyObject_Vectorcall, function.ptr(), arguments, count, nullptr);
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// A call's arrays, as Python holds them and as the kernel sees them. `out` may be None, `upstream`
// is None in a forward pass, and `cache` is None but for qk_norm_into_cache.
class BoundCall {
 public:
  BoundCall(nb::handle operands, nb::handle out, nb::handle upstream, nb::handle cache,
            bool grad_enabled)
      : operands_(operands),
        out_(out),
        upstream_(upstream),
        cache_(cache),
        signature_(grad_enabled) {
    Call& call = job_.call();
    auto& [q, k, v] = call.sides;
    call.backward = !upstream.is_none();
    if (call.backward) signature_.mark_backward();
    readable_ =
        read(&Signature::add_input, operands,
             {&q.x, &k.x, &q.weight, &k.weight, &q.bias, &k.bias, &call.positions, &call.cos,
              &call.sin}) &&
        (call.backward ? read(&Signature::add_input, upstream, {&q.dy, &k.dy})
                       : out.is_none() || read(&Signature::add_output, out, {&q.out, &k.out})) &&
        (cache.is_none() || read_cache());
  }

  bool readable() const { return readable_; }
  std::string_view signature() const { return signature_.bytes(); }

  nb::object run(const PreparedCall& prepared, int threads) {
    const bool on_cpu = prepared.launch.is_none();
    if (!readable_ || (on_cpu && signature_.has_gpu_memory())) {
      throw nb::type_error("the kernel got an array that it cannot read");
    }
    Call& call = job_.call();
    auto& [q, k, v] = call.sides;
    const bool fresh = call.backward || out_.is_none();
    nb::object results =
        call.backward
            ? allocate(prepared, {&q.out, &k.out, &q.dweight, &k.dweight, &q.dbias, &k.dbias})
        : fresh ? allocate(prepared, {&q.out, &k.out})
                : nb::borrow(out_);
    if (!cache_.is_none()) {
      const nb::handle keys = PyTuple_GET_ITEM(cache_.ptr(), 2),
                       values = PyTuple_GET_ITEM(cache_.ptr(), 3);
      results = nb::make_tuple(nb::handle(PyTuple_GET_ITEM(results.ptr(), 0)), keys, values);
      k.out = keys_;
    }
    if (on_cpu) {
      call.settings = prepared.settings, call.value_settings = prepared.value_settings;
      k.scale = prepared.k_scale, v.scale = prepared.v_scale;
      if (call.backward) q.x.present = q.out.present, k.x.present = k.out.present;
      run_on_cpu(threads, fresh);
    } else {
      PyObject* const arguments[] = {operands_.ptr(), upstream_.ptr(), results.ptr(), cache_.ptr()};
      call_python(prepared.launch, arguments, std::size(arguments));
    }
    return prepared.after.is_none() ? results : call_after(prepared.after, results);
  }

 private:
  bool read(bool (Signature::*add)(PyObject*, Array&), nb::handle objects, Arrays arrays) {
    expect_tuple(objects, arrays.size());
    Py_ssize_t i = 0;
    for (Array* array : arrays) {
      if (!(signature_.*add)(PyTuple_GET_ITEM(objects.ptr(), i++), *array)) return false;
    }
    return true;
  }

  bool read_cache() {
    Call& call = job_.call();
    auto& [q, k, v] = call.sides;
    // As for an output, the signature says where each overlaps an earlier array, `out` among them.
    return read(&Signature::add_output, cache_,
                {&v.x, &call.slots, &keys_, &v.out, &k.scales, &v.scales});
  }

  static nb::object allocate(const PreparedCall& prepared, Arrays arrays) {
    expect_tuple(prepared.allocators, arrays.size());
    nb::object all = nb::steal(PyTuple_New(arrays.size()));
    if (!all.is_valid()) throw nb::python_error();
    Py_ssize_t i = 0;
    for (Array* array : arrays) {
      const nb::handle allocator = PyTuple_GET_ITEM(prepared.allocators.ptr(), i);
      nb::object made = allocator.is_none() ? nb::none() : call_python(allocator, nullptr, 0);
      if (read_array(made.ptr(), *array).source == Source::unreadable) {
        throw nb::type_error("the kernel got an output that it cannot write");
      }
      PyTuple_SET_ITEM(all.ptr(), i++, made.release().ptr());
    }
    return all;
  }

  void run_on_cpu(int threads, bool fresh) {
    job_.prepare(threads > 0 ? threads : default_threads(), fresh);
    if (job_.bytes() < kReleaseGilBytes) return run_job(job_);
    const ReleasedGil released;
    run_job(job_);
  }

  nb::object call_after(nb::handle after, nb::handle results) const {
    PyObject* arguments[1 + kOperands] = {results.ptr()};
    for (int i = 0; i < kOperands; ++i) arguments[1 + i] = PyTuple_GET_ITEM(operands_.ptr(), i);
    return call_python(after, arguments, std::size(arguments));
  }

  const nb::handle operands_, out_, upstream_, cache_;
  Job job_;
  Array keys_;
  Signature signature_;
  bool readable_;
};

// One function, so that a repeated call reads its arrays once.
nb::object lookup_and_run(nb::handle operands, nb::handle out, nb::handle upstream,
                          nb::handle options, bool grad_enabled, int threads, nb::handle cache) {
  BoundCall call(operands, out, upstream, cache, grad_enabled);
  if (!call.readable() || !PyTuple_Check(options.ptr())) return nb::none();
  const auto prepared = call_cache::lookup(call.signature(), options);
  return prepared ? call.run(*prepared, threads) : nb::none();
}

bool is_stored(nb::handle operands, nb::handle out, nb::handle upstream, const nb::tuple& options,
               bool grad_enabled, nb::handle cache) {
  const BoundCall call(operands, out, upstream, cache, grad_enabled);
  return call.readable() && call_cache::lookup(call.signature(), options);
}

void store(nb::handle operands, nb::handle out, nb::handle upstream, const nb::tuple& options,
           bool grad_enabled, nb::handle prepared, nb::handle cache) {
  const BoundCall call(operands, out, upstream, cache, grad_enabled);
  if (call.readable()) call_cache::store(call.signature(), options, prepared);
}

nb::object run(nb::handle operands, nb::handle out, nb::handle upstream, nb::handle prepared,
               int threads, nb::handle cache) {
  return BoundCall(operands, out, upstream, cache, false).run(PreparedCall(prepared), threads);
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
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  const auto cache = nb::arg() = nb::none();
  m.def("lookup_and_run", lookup_and_run, any, optional, optional, any, any, any, cache);
  m.def("is_stored", is_stored, any, optional, optional, any, any, cache);
  m.def("store", store, any, optional, optional, any, any, any, cache);
  m.def("run", run, any, optional, optional, any, any, cache);
  m.def("clear_cache", call_cache::clear);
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
