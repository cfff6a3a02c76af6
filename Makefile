PYTHON ?= python3
CLUSTER_TESTS ?= tests/end_to_end
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet
# Most tests wait for a server, so there are more workers than cores.
PYTEST := $(BIN)/pytest --numprocesses 5 --dist loadgroup
SANDBOX := $(BIN)/python -m tests.testbed.sandbox
CLUSTER_PYTEST := $(SANDBOX) $(BIN)/pytest $(CLUSTER_TESTS) --timeout 600

.PHONY: demo setup test fetch-cluster test-cluster test-triton test-all lint benchmark

demo: .venv/.runtime
	$(BIN)/labctl bench --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local --rate 1,2,4 --requests 24

setup: .venv/.development

test: .venv/.development
	$(PYTEST) -m "not slow"

# Installs the programs that test-cluster runs. The sandbox sees "not slow", and skips those that only slow tests run.
fetch-cluster: .venv/.development
	$(SANDBOX) true "not slow"

test-cluster: .venv/.development
	$(CLUSTER_PYTEST) -m "not slow"

test-triton: .venv/.development
	$(BIN)/pytest tests/triton_engine

test-all: .venv/.development
	LABCTL_TEST_EXAMPLES=200 $(PYTEST)
	$(BIN)/pytest tests/triton_engine
	$(CLUSTER_PYTEST)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.development
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.embeddings
	$(BIN)/python -m benchmarks.analysis
	$(BIN)/python -m benchmarks.sizing
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.batch
	$(BIN)/python -m benchmarks.streams
	$(BIN)/python -m benchmarks.commands

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "labctl needs Python 3.11: pass PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --editable '.[test,lint]'
	@touch $@ .venv/.runtime
