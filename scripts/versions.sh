#!/usr/bin/env bash
# The tests on Python 3.12, with the oldest release of each dependency that pyproject.toml allows.
source "$(dirname "$0")/common.sh"

PYTHON=python3.12
if ! $PYTHON --version 2>/dev/null; then
  micromamba create --quiet --yes --prefix "$WORK/python" --channel conda-forge python=3.12
  PYTHON=$WORK/python/bin/python
fi
environment venv torch==2.10.0 triton==3.6.0 "${TEST_TOOLS[@]}" accelerate peft \
  numpy==2.0.0 rich==13.0.0 jax==0.8.2 flax==0.12.2 "transformers==4.57.*" "huggingface_hub==0.36.*" \
  "safetensors==0.5.*" "ml_dtypes==0.5.*" "gguf==0.17.*" "matplotlib==3.8.*" "beautifulsoup4==4.13.*" "chardet==5.0.*"
install
pytest -q -n 2 --dist loadgroup "${CONFORMANCE[@]}" tests/patch tests/op/test_{errors,spec,repeats}.py \
  tests/frontends/test_{torch,fallback,jax,jax_sharding}.py tests/layers/test_{layers,flax,config}.py \
  tests/tools/test_{cli,inspect_files,texts}.py tests/triton/test_triton_{compile,routes}.py \
  -k "not (avx2 or generic or odd or guarded)"
