VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3

.PHONY: demo test test-slow test-gpu lint bench

demo: $(VENV)/.demo
	$(BIN)/rankwise demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.slow
	$(BIN)/pytest -m slow $(ARGS)

test-gpu: $(VENV)/.test
	$(BIN)/pytest -m gpu -rs $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The pin holds for this environment only; setup.cfg says what the package supports.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	touch $@

$(VENV)/.demo: setup.cfg $(VENV)/.torch
	$(BIN)/pip install -q -e ".[lightning]"
	touch $@

$(VENV)/.test $(VENV)/.slow $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: setup.cfg $(VENV)/.torch
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
