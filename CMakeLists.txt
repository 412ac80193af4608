cmake_minimum_required(VERSION 3.18...3.31)
project(qknorm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

nanobind_add_module(_cpu NOMINSIZE
  csrc/bindings/call_cache.cpp csrc/bindings/python.cpp csrc/bindings/python_arrays.cpp
  csrc/bindings/signature.cpp csrc/bindings/xla.cpp
  csrc/runtime/bounds.cpp csrc/runtime/frequencies.cpp csrc/runtime/isa.cpp csrc/runtime/job.cpp
  csrc/runtime/pages.cpp csrc/runtime/scratch.cpp csrc/runtime/tasks.cpp csrc/runtime/threads.cpp)
target_link_libraries(_cpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(OpenMP_CXX_FOUND)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

# XLA's FFI is header-only, so nothing of jaxlib is linked. Without it JAX runs plain code.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(EXISTS "${jaxlib}/include/xla/ffi/api/ffi.h")
  target_include_directories(_cpu SYSTEM PRIVATE "${jaxlib}/include")
  target_compile_definitions(_cpu PRIVATE QKNORM_HAS_XLA)
endif()

set(QKNORM_OPTIMISE -O2 CACHE STRING "The kernel's optimisation level")

# One source, built once for each instruction set. csrc/runtime/isa.cpp chooses at run time.
# Packing neighbouring pointers into vectors would only stall the loads that follow, hence no SLP.
function(add_kernel isa)
  string(TOUPPER ${isa} upper)
  add_library(kernel_${isa} OBJECT csrc/kernel/kernel.cpp)
  target_compile_definitions(kernel_${isa} PRIVATE QKNORM_${upper} QKNORM_KERNEL=kernel_${isa})
  target_compile_options(kernel_${isa} PRIVATE
    ${QKNORM_OPTIMISE} -ftree-vectorize -fno-tree-slp-vectorize -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_cpu PRIVATE kernel_${isa})
endfunction()

add_kernel(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi2)
  add_kernel(avx2 ${avx2_flags})
  add_kernel(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(_cpu PRIVATE QKNORM_HAS_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernel(neon)
  target_compile_definitions(_cpu PRIVATE QKNORM_HAS_NEON)
endif()

install(TARGETS _cpu LIBRARY DESTINATION qknorm/_kernels)
