PYTHON ?= python3
VENV ?= .venv
INSTALLER ?= pip
# The shipped tunings were timed with this torch and its Triton. To test the newest: make test TORCH=2.16 VENV=.venv-new
TORCH ?= 2.11
BIN := $(VENV)/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# One thread for each worker, so that the workers don't compete for cores.
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 20
REAL_MODEL_TESTS := tests/clients/test_real_model.py

ifeq ($(INSTALLER),uv)
INSTALL := $(BIN)/pip install --quiet uv && $(BIN)/uv pip install --quiet --no-cache --python $(BIN)/python
else
INSTALL := $(BIN)/pip install --quiet
endif

.PHONY: setup demo test test-full lint types

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[dev]' 'torch==$(TORCH).*'
	touch $@

$(VENV)/.clients-installed: $(VENV)/.installed
	$(INSTALL) --editable '.[dev,clients,ray]' 'torch==$(TORCH).*'
	touch $@

demo: setup
	$(BIN)/kogtune probe --quick
	$(BIN)/kogtune tune $(DEMO_MODEL) --trials 12 --budget 30s
	$(BIN)/kogtune generate $(DEMO_MODEL) "What is the capital of France?"

test: setup
	$(PYTEST_IN_PARALLEL) -m 'not gpu and not slow'

# The real model's tests share one server of 7 GB. GPU tests run one at a time, because some fill the card.
test-full: $(VENV)/.clients-installed
	$(PYTEST_IN_PARALLEL) -m 'not gpu' --ignore $(REAL_MODEL_TESTS)
	$(BIN)/pytest $(REAL_MODEL_TESTS)
	$(BIN)/pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy doesn't follow setuptools' package-dir table, so it gets the five folders laid out as they install.
types: setup
	rm -rf build/types && mkdir -p build/types
	cp -r kogtune build/types/ && cp -r db engine kernels probes build/types/kogtune/
	cd build/types && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache kogtune
