PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
RUNTIMES := $(abspath $(VENV))/runtimes

.PHONY: demo test test-lowest lint docs bench gpu-check runtime-check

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

runtime-check: $(READY) $(RUNTIMES)/vllm/.installed $(RUNTIMES)/llama.cpp/.installed
	QAT_VLLM=$(RUNTIMES)/vllm QAT_LLAMA_CPP=$(RUNTIMES)/llama.cpp/bin \
		$(BIN)/pytest -q tests/runtimes tests/qat/exporting

# vLLM's wheel pins a torch of its own, so it goes in a folder apart, without its dependencies.
$(RUNTIMES)/vllm/.installed: tests/runtimes/requirements.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

$(RUNTIMES)/llama.cpp/.installed: | $(READY)
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
