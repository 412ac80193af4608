#include "xla.h"

#if !defined(QKNORM_HAS_XLA)
void* qknorm::xla_handler() { return nullptr; }
#else

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <thread>

#include "../runtime/job.h"
#include "../runtime/threads.h"
#include "xla/ffi/api/ffi.h"

namespace qknorm {
namespace {

namespace ffi = xla::ffi;

// Waking one of XLA's threads takes about as long as the op does on this many bytes.
constexpr int64_t kBytesToShare = 256 << 10;

DType dtype_of(ffi::DataType type) {
  using T = ffi::DataType;
  if (type == T::F32) return DType::f32;
  if (type == T::F64) return DType::f64;
  if (type == T::F16) return DType::f16;
  if (type == T::BF16) return DType::bf16;
  if (type == T::S8 || type == T::S16 || type == T::S32 || type == T::S64) return DType::signed_int;
  if (type == T::U8 || type == T::U16 || type == T::U32 || type == T::U64) {
    return DType::unsigned_int;
  }
  throw std::invalid_argument("the kernel got a dtype that it cannot read");
}

void read(const ffi::AnyBuffer& buffer, Array& array) {
  const auto shape = buffer.dimensions();
  if (shape.size() > kMaxAxes - 2) throw std::invalid_argument("an array has more than 64 axes");
  array.present = true;
  array.data = static_cast<char*>(buffer.untyped_data());
  array.dtype = dtype_of(buffer.element_type());
  array.item_size = int(ffi::ByteWidth(buffer.element_type()));
  array.axes = int(shape.size());
  int64_t stride = array.item_size;
  for (int axis = array.axes; axis-- > 0; stride *= shape[axis]) {
    array.shape[axis] = shape[axis];
    array.strides[axis] = stride;
  }
}

void read(ffi::Result<ffi::AnyBuffer> buffer, Array& array) { read(*buffer, array); }

// `buffers` holds those of `arrays` whose bit is set in `present`.
template <class Buffers>
void read_all(const Buffers& buffers, int64_t present, std::initializer_list<Array*> arrays) {
  std::size_t next = 0;
  for (Array* array : arrays) {
    if (present & 1) {
      auto buffer = buffers.template get<ffi::AnyBuffer>(next++);
      if (buffer.has_error()) throw std::invalid_argument("the kernel got too few arrays");
      read(buffer.value(), *array);
    }
    present >>= 1;
  }
}

// The caller runs workers too, and waits only for those already begun. So a pool that is busy, or
// whose thread the caller is, cannot block it. A helper that comes late finds nothing to do.
void run_on(ffi::ThreadPool& pool, const Job& job) {
  struct Progress {
    std::atomic<int> begun{0}, done{0};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, &job, workers = job.workers()] {
    for (int worker; (worker = progress->begun++) < workers; ++progress->done) job.run(worker);
  };
  const int64_t threads = std::min<int64_t>(job.workers(), job.bytes() / kBytesToShare);
  try {
    for (int helper = 1; helper < threads; ++helper) pool.Schedule([work] { work(); });
  } catch (const std::bad_alloc&) {  // those already scheduled still use `job`, so carry on
  }
  work();
  while (progress->done < job.workers()) std::this_thread::yield();
  job.finish();
}

// `settings` holds the numbers of Settings in order. The two lists are empty if they are not given.
ffi::Error handle(ffi::ThreadPool pool, ffi::Span<const double> settings,
                  ffi::Span<const double> frequencies, ffi::Span<const int64_t> axes, int64_t given,
                  int64_t wanted, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) try {
  const auto fits = [&](auto list) { return list.size() == 0 || 2.0 * list.size() == settings[5]; };
  if (settings.size() != 12 || !fits(frequencies) || !fits(axes)) {
    throw std::invalid_argument("the kernel got the wrong settings");
  }
  Job job;
  Call& call = job.call();
  auto& [q, k, v] = call.sides;
  const auto& s = settings;
  call.settings = {NormKind(int(s[0])),
                   s[1],
                   s[2],
                   s[3] != 0,
                   s[4] != 0,
                   int64_t(s[5]),
                   s[6] != 0,
                   s[7],
                   s[8],
                   s[9],
                   s[10] != 0,
                   s[11],
                   frequencies.size() ? frequencies.begin() : nullptr,
                   axes.size() ? axes.begin() : nullptr};
  read_all(inputs, given,
           {&q.x, &k.x, &q.weight, &k.weight, &q.bias, &k.bias, &call.positions, &call.cos,
            &call.sin, &q.dy, &k.dy});
  read_all(outputs, wanted, {&q.out, &k.out, &q.dweight, &k.dweight, &q.dbias, &k.dbias});
  call.backward = q.dy.present || k.dy.present;
  q.x.present = q.out.present, k.x.present = k.out.present;
  job.prepare(int(std::clamp<int64_t>(pool.num_threads(), 1, default_threads())), true);
  run_on(pool, job);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "qknorm ran out of memory"};
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(error.what());
}

XLA_FFI_DEFINE_HANDLER(kHandler, handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<ffi::Span<const double> >("settings")
                           .Attr<ffi::Span<const double> >("frequencies")
                           .Attr<ffi::Span<const int64_t> >("axes")
                           .Attr<int64_t>("given")
                           .Attr<int64_t>("wanted")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

void* xla_handler() { return reinterpret_cast<void*>(kHandler); }

}  // namespace qknorm
#endif
