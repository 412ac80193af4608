#include "isa.h"

#include <atomic>
#include <stdexcept>

namespace qknorm {

extern const Kernel kernel_avx512, kernel_avx2, kernel_neon, kernel_generic;

namespace {

struct Isa {
  const char* name;
  const Kernel* kernel;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(QKNORM_HAS_X86)
  __builtin_cpu_init();
  // Every CPU with these three also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &kernel_avx512});
  }
  if (avx2) found.push_back({"avx2", &kernel_avx2});
#elif defined(QKNORM_HAS_NEON)
  found.push_back({"neon", &kernel_neon});
#endif
  found.push_back({"generic", &kernel_generic});
  return found;
}

const std::vector<Isa> supported = detect();
std::atomic<const Isa*> selected{&supported.front()};

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : supported) names.push_back(isa.name);
  return names;
}

void select_isa(const std::string& name) {
  for (const Isa& isa : supported) {
    if (name == isa.name) return selected.store(&isa);
  }
  throw std::invalid_argument("this CPU has no kernel named " + name);
}

// Staged stores take two thirds of the time of ordinary ones on a Zen 4, and in float32 on a Zen 3,
// but a third more on a Skylake.
bool staging_pays() {
#if defined(QKNORM_HAS_X86)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

const char* selected_isa() { return selected.load()->name; }
const Kernel& selected_kernel() { return *selected.load()->kernel; }

}  // namespace qknorm
