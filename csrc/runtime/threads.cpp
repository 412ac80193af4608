#include "threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace qknorm {
namespace {

// Starting a thread takes about as long as the op does on this many bytes.
constexpr int64_t kBytesPerNewThread = 512 << 10;

// Whether this process was forked before the library was loaded: Linux's PF_FORKNOEXEC flag.
bool born_of_fork() {
  char line[1024] = "";
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  const char* fields = std::strrchr(line, ')');
  unsigned flags = 0;
  return fields && std::sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 && flags & 0x40;
}

// A forked child inherits libgomp's pool without its threads, and would wait for them for ever.
bool forked = born_of_fork();

// So would anything else in the child that uses OpenMP, such as PyTorch. A thread whose pool we
// have used therefore ends it before it forks, with this function of its runtime. It restarts when
// needed.
using PauseFunction = int (*)(int kind);
thread_local PauseFunction pause_pool = nullptr;

void end_pool() {
  constexpr int soft = 1;
  if (const PauseFunction pause = std::exchange(pause_pool, nullptr)) pause(soft);
}

// By name, since a runtime from before OpenMP 5 has none, and must still load.
PauseFunction pause_function(void* library) {
  return reinterpret_cast<PauseFunction>(dlsym(library, "omp_pause_resource_all"));
}

[[maybe_unused]] const int watching = pthread_atfork(end_pool, nullptr, [] { forked = true; });

void run_on_new_threads(const Job& job) {
  const int count = int(std::clamp<int64_t>(job.bytes() / kBytesPerNewThread, 1, job.workers()));
  const auto work = [&](int thread) {
    for (int worker = thread; worker < job.workers(); worker += count) job.run(worker);
  };
  std::vector<std::thread> threads;
  for (int thread = 1; thread < count; ++thread) {
    try {
      threads.emplace_back(work, thread);
    } catch (const std::exception&) {
      work(thread);
    }
  }
  work(0);
  for (std::thread& thread : threads) thread.join();
}

// Another library's OpenMP runtime, through the entry points that GCC's code calls.
struct Runtime {
  void (*parallel)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_num)(), (*num_threads)(), (*max_threads)();
  PauseFunction pause;
};
std::atomic<const Runtime*> shared{nullptr};

void run_on_openmp(const Job& job) {
  // libgomp ends and restarts threads when a team's size changes, so keep to the usual size.
  const int team = std::max(job.workers(), default_threads());
  if (const Runtime* runtime = shared) {
    const auto work = [](void* data) {
      const Job& job = *static_cast<const Job*>(data);
      const int first = shared.load()->thread_num(), step = shared.load()->num_threads();
      for (int worker = first; worker < job.workers(); worker += step) job.run(worker);
    };
    pause_pool = runtime->pause;
    return runtime->parallel(work, const_cast<Job*>(&job), team, 0);
  }
  static const PauseFunction own = pause_function(RTLD_DEFAULT);
  pause_pool = own;
#pragma omp parallel for schedule(static, 1) num_threads(team)
  for (int worker = 0; worker < job.workers(); ++worker) job.run(worker);
}

}  // namespace

void share_openmp(const char* library) {
  void* handle = shared ? nullptr : dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return;
  const auto find = [&](auto& function, const char* name) {
    return function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(handle, name));
  };
  static Runtime r;
  if (find(r.parallel, "GOMP_parallel") && find(r.thread_num, "omp_get_thread_num") &&
      find(r.num_threads, "omp_get_num_threads") && find(r.max_threads, "omp_get_max_threads")) {
    r.pause = pause_function(handle);
    shared = &r;
  }
}

int default_threads() {
  if (const Runtime* runtime = shared) return runtime->max_threads();
#if defined(_OPENMP)
  return omp_get_max_threads();
#else
  static const int count = [] {
    const char* setting = std::getenv("OMP_NUM_THREADS");
    const int asked = setting ? std::atoi(setting) : 0;
    return asked > 0 ? asked : std::max(1, int(std::thread::hardware_concurrency()));
  }();
  return count;
#endif
}

bool uses_openmp() {
#if defined(_OPENMP)
  return !forked;
#else
  return !forked && shared;
#endif
}

void run_job(const Job& job) {
  if (job.workers() == 1) {
    job.run(0);
  } else if (uses_openmp()) {
    run_on_openmp(job);
  } else {
    run_on_new_threads(job);
  }
  job.finish();
}

}  // namespace qknorm
