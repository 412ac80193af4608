#!/usr/bin/env bash
# Each way to build and install the package, tried outside the checkout. For Linux, with clang and
# its OpenMP (Debian: clang, libomp-dev). It takes the last commit, not the working tree.
source "$(dirname "$0")/common.sh"
git clone --quiet . "$WORK/clone"
cd "$WORK"

environment tools build auditwheel patchelf
python -m build --outdir dist clone >build.log  # the sdist, and a wheel built from it
auditwheel repair --wheel-dir repaired dist/*.whl 2>>build.log

echo "The repaired wheel, with no compiler on the path"
environment wheel
PATH=$VIRTUAL_ENV/bin pip install --quiet --only-binary :all: repaired/*.whl
PATH=$VIRTUAL_ENV/bin qknorm demo
pip install --quiet "$TORCH" "${TEST_TOOLS[@]}"
pytest -q "$ROOT/tests/op/test_threads.py"  # such as that it runs on PyTorch's threads

echo "The sdist, with clang"
environment sdist "${TEST_TOOLS[@]}"
CXX=clang++ pip install --quiet dist/*.tar.gz
qknorm demo
qknorm info | grep "(OpenMP)"
pytest -q -n 2 "${CONFORMANCE[@]}"

echo "The git repository, without OpenMP"
environment git "${TEST_TOOLS[@]}"
pip install --quiet -C cmake.define.CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON "git+file://$WORK/clone"
qknorm demo
qknorm info | grep "without OpenMP"
pytest -q -n 2 "${CONFORMANCE[@]}"
