# shellcheck shell=bash
# Sourced by the other scripts. Each starts from an empty folder $WORK, named after itself.
set -euo pipefail
cd "$(dirname "$0")/.."
ROOT=$PWD
WORK=$ROOT/build/$(basename "$0" .sh)
rm -rf "$WORK"
mkdir -p "$WORK"
export OMP_WAIT_POLICY=passive PIP_DISABLE_PIP_VERSION_CHECK=1
PYTHON=${PYTHON:-python3}
TORCH=${TORCH:-torch}
TEST_TOOLS=(pytest pytest-xdist hypothesis psutil ml_dtypes)
CONFORMANCE=("$ROOT"/tests/op/test_{conformance,pitfalls,memory,spellings}.py)

# environment NAME [REQUIREMENT...]: makes the virtual environment $WORK/NAME, and activates it.
environment() {
  "$PYTHON" -m venv "$WORK/$1"
  source "$WORK/$1/bin/activate"
  if (($# > 1)); then pip install --quiet "${@:2}"; fi
}

# install [OPTION...]: builds the checkout afresh, into the active environment.
install() {
  pip install --quiet --config-settings build-dir="$VIRTUAL_ENV/build" "$@" "$ROOT"
}
