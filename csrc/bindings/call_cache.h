// The cache of validated calls, so that a repeated one needs no more Python. All needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string_view>
#include <vector>

#include "../runtime/call.h"

namespace qknorm {

// The `PreparedCall` of qknorm/_kernels/calls.py.
struct PreparedCall {
  explicit PreparedCall(nanobind::handle prepared);
  PreparedCall(const PreparedCall&) = delete;

  Settings settings, value_settings{};
  double k_scale, v_scale;
  std::vector<double> frequencies;  // `settings` points to these two
  std::vector<int64_t> axes;
  nanobind::tuple allocators;
  nanobind::object after, launch;
};

// The key is the arrays' signature and a tuple of the call's other arguments. Those match if they
// are equal and of one type.
namespace call_cache {

std::shared_ptr<const PreparedCall> lookup(std::string_view signature, nanobind::handle options);
void store(std::string_view signature, const nanobind::tuple& options, nanobind::handle prepared);
void clear();

}  // namespace call_cache
}  // namespace qknorm
