PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*/*.*)
# The releases that the tests run on, and the oldest Triton that is allowed.
TORCH ?= torch==2.14.1
TORCHVISION ?= torchvision==0.29.1
OLD_TRITON := triton==3.6.0
CASES = not exhaustive
# The op and its errors, the layers and the patch, with a few cases of each slow back end.
QUICK := tests/op/test_conformance.py tests/op/test_pitfalls.py tests/op/test_errors.py \
	tests/op/test_repeats.py tests/frontends/test_torch.py tests/layers/test_torch_layers.py \
	tests/patch/test_patch.py
NOT_QUICK := ((triton or jax) and not bfloat16-gemma) or guarded or odd or \
	any_shape or compile or derivatives or export or opcheck or under_2_gb or 270m

# The tests start many processes, each of which would compile PyTorch's modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all quick old-triton lint bench gpu sweep fuzz census mutants sanitize emulate versions packages clean

run: $(VENV)/.installed
	$(BIN)/qknorm demo

test: $(VENV)/.test-tools
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup -m "not exhaustive"

test-all: CASES = exhaustive or not exhaustive
test-all: $(VENV)/.test-tools old-triton
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup

quick: $(VENV)/.test-tools
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 $(QUICK) -m "not exhaustive" \
		-k "not ($(NOT_QUICK))"

old-triton: $(VENV)/.test-tools $(VENV)/old-triton
	PYTHONPATH=$(VENV)/old-triton $(BIN)/pytest -q -n 2 tests/triton/test_triton_compile.py \
		-m "$(CASES)"

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.test-tools
	$(BIN)/qknorm bench

# These two use $(PYTHON) as it is, and no network. docs/gpu.md has their OPTIONS.
gpu:
	$(PYTHON) scripts/gpu.py $(OPTIONS)

sweep:
	$(PYTHON) scripts/gpu.py --sweep $(OPTIONS)

fuzz: $(VENV)/.test-tools
	FUZZ_CALLS=100000 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 tests/op/test_fuzz.py

census: $(VENV)/.test-tools
	$(BIN)/python scripts/census.py --write

mutants: $(VENV)/.test-tools
	$(BIN)/python scripts/mutate_kernel.py

# Each makes environments of its own under build/. docs/platforms.md says what they need.
sanitize emulate versions packages:
	PYTHON=$(PYTHON) TORCH=$(TORCH) scripts/$@.sh

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --editable ".[files]"
	touch $@

# pip takes the extra from the copy just installed, and does not build the kernel again.
# Compiling every module beforehand would take minutes, and the tests import few of them.
$(VENV)/.test-tools: $(VENV)/.installed
	$(BIN)/pip install --no-compile "$(TORCH)" "$(TORCHVISION)"
	$(BIN)/pip install --no-compile "qknorm[test]"
	touch $@

$(VENV)/old-triton: | $(BIN)/python
	$(BIN)/pip install --no-compile --no-deps --target $@ "$(OLD_TRITON)"
