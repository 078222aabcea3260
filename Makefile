# Each target sets up what it needs in .venv. Choose the interpreter with: make PYTHON=python3.12 TARGET
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint golden benchmarks
.NOTPARALLEL:

# Compile a sample and run it: on the GPU if one can, and otherwise in the simulator.
demo: .venv/has-bwgen
	mkdir -p build
	$(BIN)/bwgen compile samples/linear_gelu.bwk -o build/linear_gelu.ptx
	$(BIN)/bwgen run samples/linear_gelu.bwk

# Tests that need torch or a GPU skip without one. Pass more to pytest with ARGS, as in ARGS="-m exhaustive".
test: .venv/has-dev
	$(BIN)/python -m compileall -q bwgen  # or, where Python keeps no bytecode, each test's subprocess would
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Rewrite tests/golden from today's compiler. Read the diff before you commit it.
golden: .venv/has-dev
	$(BIN)/python -m tests.test_golden

benchmarks: .venv/has-torch
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(or $(PYTHON),$(error bwgen needs Python 3.11 or later, and none is on the PATH)) -m venv .venv

.venv/has-bwgen: pyproject.toml | $(BIN)/pip
	@echo "Installing bwgen in .venv"
	@$(PIP) --editable .
	@touch $@

.venv/has-dev .venv/has-torch: .venv/has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing bwgen[$*] in .venv"
	@$(PIP) --editable ".[$*]"
	@touch $@ .venv/has-bwgen
