#!/usr/bin/env bash
# The tests on the oldest release of each dependency that pyproject.toml allows. Run it on Python 3.11.
source "$(dirname "$0")/common.sh"

environment venv "$TORCH" "${TEST_TOOLS[@]}" accelerate peft \
  numpy==2.0.0 rich==13.0.0 jax==0.8.2 flax==0.12.2 "transformers==4.57.*" "huggingface_hub==0.36.*" \
  "safetensors==0.5.*" "ml_dtypes==0.5.*" "gguf==0.17.*" "matplotlib==3.8.*" \
  triton==3.7.1  # the one that PyTorch 2.13 ships with
install
pytest -q -n 2 --dist loadgroup "${CONFORMANCE[@]}" tests/patch tests/op/test_{errors,spec}.py \
  tests/frontends/test_{torch,jax,jax_sharding}.py tests/layers/test_{layers,flax,config}.py \
  tests/tools/test_{cli,inspect_files}.py tests/triton/test_triton_{compile,routes}.py \
  -k "not (avx2 or generic or odd or guarded)"
