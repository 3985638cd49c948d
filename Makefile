PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint docs bench gpu-check

demo: $(READY)
	$(BIN)/qat demo

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python tools/api_reference.py

bench: $(READY)
	$(BIN)/python benchmarks/run.py

gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
