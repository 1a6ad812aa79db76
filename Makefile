# Each target sets up VENV by itself. PYTHON chooses the interpreter, 3.11 or newer.
# With EXTRAS=dev there is no PyTorch, GPU compiler or other extra, and their tests skip.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,plan,bench,wandb,mlflow,scores,gguf,harness
# Which tests to run, as a marker expression such as "newest". By default, all.
MARKED ?=
BIN := $(VENV)/bin

# Few of the installed files are ever imported, so Python compiles them on first use, and must
# be allowed to keep the result.
PIP := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart install test lint benchmark

quickstart: $(VENV)/.installed
	$(BIN)/python -m jaxtrain.main --config configs/quickstart.yaml

install: $(VENV)/.installed-$(EXTRAS)

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "$(MARKED)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.versus_torch

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(PIP) -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(PIP) -e '.[$*]'
	touch $(VENV)/.installed $@
