// How to run the calls that have passed validation, so that a repeated one needs no more Python.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string_view>

#include "call.h"

namespace qknorm {

// The `Recipe` of qknorm/_kernels/cpu.py.
struct Recipe {
  explicit Recipe(nanobind::handle recipe);

  Settings settings;
  nanobind::tuple makers;
  nanobind::object after;
};

// A recipe is filed under the arrays' signature and the call's other arguments. Options match if
// they are equal and of one type. Both functions need the GIL.
std::shared_ptr<const Recipe> find_recipe(std::string_view signature, nanobind::handle options);
void file_recipe(std::string_view signature, nanobind::handle options,
                 std::shared_ptr<const Recipe> recipe);

}  // namespace qknorm
