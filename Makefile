PYTHON ?= python3
# The queues that the benchmark compares with need Python 3.12.
BENCH_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-matrix chaos lint format demo bench

test: lint
	$(BIN)/pytest -n 3 $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

test-matrix: $(VENV)/.installed
	$(BIN)/python tests/matrix.py $(ARGS)

chaos: $(VENV)/.installed
	$(BIN)/python tests/chaos/run.py $(ARGS)

demo: $(VENV)/.installed
	$(BIN)/python examples/orders/demo.py

GRAPHILE := .venv-bench/node_modules/graphile-worker

# Without npm, the benchmark leaves Graphile Worker out and says so.
bench: .venv-bench/.installed
	test -d $(GRAPHILE) || ! command -v npm || npm install --silent --prefix .venv-bench \
		--no-save --no-package-lock graphile-worker@0.18.0
	.venv-bench/bin/python bench/run.py $(ARGS)

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-bench/.installed: pyproject.toml bench/requirements.txt
	test -x .venv-bench/bin/pip || $(BENCH_PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[postgres]' -r bench/requirements.txt
	touch $@
