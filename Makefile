PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test test-lowest lint docs bench gpu-check

demo: $(READY)
	$(BIN)/qat demo

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# Only what users install is held down; the tools that the tests need are resolved around it.
test-lowest: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --only-binary :all: --extra recipes \
		pyproject.toml > $(VENV)/lowest/pins.txt
	$(BIN)/uv pip install --quiet --python $(VENV)/lowest --constraint $(VENV)/lowest/pins.txt --editable '.[dev]'
	$(VENV)/lowest/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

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
