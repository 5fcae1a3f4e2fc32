# Each target sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
SWEEP_RESULTS ?= $(HOME)/.cache/lorapass/sweep.jsonl
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
NATIVE_SOURCES := CMakeLists.txt $(shell find runtime/csrc -type f)

.PHONY: demo test test-slow sweep

demo: .venv/.installed
	$(BIN)/python examples/quickstart.py

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(PYTEST)

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

# It resumes from the results that it finds: delete them to measure everything anew.
sweep: .venv/.installed-dev
	$(BIN)/python -m tests.families.sweep '$(SWEEP_RESULTS)'
	$(BIN)/python -m tests.families.page '$(SWEEP_RESULTS)' docs/models.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The second install names torch again, or pip might replace it to suit another package.
.venv/.installed: pyproject.toml $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	touch $@

.venv/.installed-dev: pyproject.toml $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@ .venv/.installed
