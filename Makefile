VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3
NCCL_VENV ?= .venv-nccl
OLDEST_VENV ?= .venv-oldest

# The large environments are installed uncompiled. Without this, each process would compile torch anew.
test-oldest test-nccl: export PYTHONDONTWRITEBYTECODE =

.PHONY: demo test test-slow test-oldest test-deepspeed test-nccl test-gpu soak lint docs bench

demo: $(VENV)/.demo
	$(BIN)/rankwise demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.slow
	$(BIN)/pytest -m slow $(ARGS)

test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-deepspeed: $(VENV)/.test $(VENV)/.deepspeed
	PYTHONPATH=$(abspath $(VENV))/deepspeed $(BIN)/pytest -m slow -k deepspeed -rs $(ARGS)

test-nccl: $(NCCL_VENV)/.installed
	tests/nccl/stand_in/run $(NCCL_VENV)/bin/python -m pytest -m gpu tests/nccl tests/rings $(ARGS)

# With the machine's own Python. It installs nothing, and ends within ten minutes.
test-gpu:
	timeout -k 5 120 $(PYTHON) -m benchmarks.gpu_throughput; benchmark=$$?; \
	timeout -k 10 -s INT 450 $(PYTHON) -m pytest -m gpu -v -rsf $(ARGS) && exit $$benchmark

soak: $(VENV)/.test
	$(BIN)/python -m tests.rings.soak $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs/site --doctree-dir build/doctrees . site

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The pin holds for this environment only; setup.cfg says what the package supports.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	touch $@

# In a folder of its own, because the frameworks import DeepSpeed wherever they find it.
$(VENV)/.deepspeed: $(VENV)/.test
	$(BIN)/pip install -q wheel pydantic
	DS_BUILD_OPS=0 $(BIN)/pip install -q --upgrade --no-deps --no-build-isolation --target $(VENV)/deepspeed \
		deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo
	touch $@

# The CUDA build of torch, 5.5 GB with its libraries.
$(NCCL_VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(NCCL_VENV)
	$(NCCL_VENV)/bin/pip install -q --no-compile torch==2.14.1 -e ".[lightning,accelerate]" hypothesis pytest pytest-timeout
	touch $@

# The main floors in setup.cfg become pins, such as torch==2.8. That torch is a CUDA build, 7 GB with its libraries.
# Recent releases of pyarrow need numpy 2, and do not tell pip so.
$(OLDEST_VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(OLDEST_VENV)
	sed -nE 's/^ +(torch|numpy|lightning|torchmetrics|accelerate|transformers|rich)>=([0-9.]+)$$/\1==\2/p' setup.cfg \
		> $(OLDEST_VENV)/floors.txt
	$(OLDEST_VENV)/bin/pip install -q --no-compile -r $(OLDEST_VENV)/floors.txt "pyarrow<22" -e ".[test]"
	touch $@

$(VENV)/.demo: setup.cfg $(VENV)/.torch
	$(BIN)/pip install -q -e ".[lightning]"
	touch $@

$(VENV)/.test $(VENV)/.slow $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: setup.cfg $(VENV)/.torch
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
