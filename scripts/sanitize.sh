#!/usr/bin/env bash
# The conformance suite and the generated calls, under AddressSanitizer and UBSan. Needs gcc.
source "$(dirname "$0")/common.sh"

environment venv "$TORCH" "${TEST_TOOLS[@]}"
CXX=g++ CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer" \
  install -C cmake.define.QKNORM_OPTIMISE=-O1 -C install.strip=false

# Python is not built with the sanitizer, so its runtime must come first. Python frees little at exit.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  pytest -q -n 2 --dist loadgroup --capture=sys "${CONFORMANCE[@]}" tests/op/test_{cache,cache_formats,fuzz,errors,repeats}.py \
  tests/op/test_threads.py::test_{the_bits_do_not_depend_on_which_thread_takes_a_task,several_python_threads_at_once} \
  -k "not (torch-plain or triton or compile or trace or a_gpu)"
