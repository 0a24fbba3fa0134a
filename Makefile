PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
CPP := $(shell find optimum_ext benchmarks tests -name '*.cpp' -o -name '*.h')
# Most of the tests' time is the compiler's, on one core. Threads that spin would starve the other worker's.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: setup demo test test-full lint format benchmark

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/optimum-cli export neuron -m HuggingFaceTB/SmolLM2-135M-Instruct --overwrite demo/
	$(BIN)/optimum-cli neuron generate -m demo/ --chat --max_new_tokens 128 --prompt "Why is the sky blue?"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

test-full: lint
	$(PYTEST) -m 'not cuda'

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

benchmark: $(READY)
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks --model granite-moe --no-kl
	$(BIN)/python -m benchmarks.footprint --model granite-moe
