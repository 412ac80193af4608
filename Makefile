PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
# The release that the tests and the published figures were run on.
TORCH ?= torch==2.13.0

.PHONY: run test lint bench gpu fuzz mutants sanitize emulate versions packages clean

run: $(VENV)/.installed
	$(BIN)/qknorm demo

test: $(VENV)/.test-tools
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.test-tools
	$(BIN)/qknorm bench

gpu: $(VENV)/.test-tools
	$(BIN)/pytest -n 4 -k cuda
	$(BIN)/qknorm bench --device cuda

fuzz: $(VENV)/.test-tools
	FUZZ_CALLS=100000 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 tests/op/test_fuzz.py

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
$(VENV)/.test-tools: $(VENV)/.installed
	$(BIN)/pip install "$(TORCH)"
	$(BIN)/pip install "qknorm[test]"
	touch $@
