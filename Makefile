PYTHON ?= python3
VENV ?= .venv
INSTALLER ?= pip
BIN := $(VENV)/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# One thread for each worker, so that the workers don't compete for cores.
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --durations 20

.PHONY: setup demo test test-full lint types

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
ifeq ($(INSTALLER),uv)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --no-cache --python $(BIN)/python --editable '.[dev]'
else
	$(BIN)/pip install --quiet --editable '.[dev]'
endif
	touch $@

demo: setup
	$(BIN)/kogtune probe --quick
	$(BIN)/kogtune tune $(DEMO_MODEL) --trials 12 --budget 30s
	$(BIN)/kogtune generate $(DEMO_MODEL) "What is the capital of France?"

test: setup
	$(PYTEST_IN_PARALLEL) -m 'not gpu and not slow'

# GPU tests run one at a time, because some fill the card.
test-full: setup
	$(PYTEST_IN_PARALLEL) -m 'not gpu'
	$(BIN)/pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy doesn't follow setuptools' package-dir table, so it gets the five folders laid out as they install.
types: setup
	rm -rf build/types && mkdir -p build/types
	cp -r kogtune build/types/ && cp -r db engine kernels probes build/types/kogtune/
	cd build/types && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache kogtune
