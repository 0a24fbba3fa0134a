PYTHON ?= python3
OLDEST_PYTHON ?= 3.10
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
XLA_VENV ?= .venv-xla
CPP := $(shell find optimum_ext benchmarks tests -name '*.cpp' -o -name '*.h')
# Each of the two workers gets one thread. Tests of threading set their own number.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup
# Only the modules that are imported get compiled, which saves a minute of installing. So Python must keep their bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo wheel test pytest test-full test-oldest test-newest test-xla test-neuron compile-neuron test-cuda lint format docs notebooks benchmark benchmark-cuda

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/optimum-cli export neuron -m HuggingFaceTB/SmolLM2-135M-Instruct --overwrite demo/
	$(BIN)/optimum-cli neuron generate -m demo/ --chat --max_new_tokens 128 --prompt "Why is the sky blue?"

wheel: $(READY)
	HATCH_BUILD_HOOK_ENABLE_CUSTOM=true $(BIN)/hatchling build --target wheel --clean

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(READY)
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: $(READY)
	$(PYTEST)

# Each part, such as test-full-ranks, runs the tests marked `full` under its paths. The last has all the others.
FULL_arm := tests/backends/test_arm.py
FULL_sanitizers := tests/backends/test_sanitizers.py
FULL_emulated := $(FULL_sanitizers)
SELECT_sanitizers := -k 'not emulated'
SELECT_emulated := -k emulated
FULL_kernels := $(filter-out $(FULL_arm) $(FULL_sanitizers),$(wildcard tests/backends/test_*.py))
FULL_models := tests/modeling tests/checkpoint
FULL_verify := tests/validation tests/quantization
FULL_engine := tests/engine tests/runner
FULL_ranks := tests/distributed
FULL_programs := $(addprefix tests/neuron/test_,stablehlo.py portability.py costs.py tasks.py)
FULL_neuron := $(filter-out $(FULL_programs),$(wildcard tests/neuron/test_*.py))
FULL_interpreted := tests/cuda
FULL_server := tests/server
FULL_install := tests/test_installing.py tests/test_deploy.py
PARTS := arm sanitizers emulated kernels models verify engine ranks programs neuron interpreted server install
FULL_rest := tests $(addprefix --ignore=,$(foreach part,$(PARTS),$(FULL_$(part))))
FULL_TARGETS := $(addprefix test-full-,$(PARTS) rest)
.PHONY: $(FULL_TARGETS)

test-full: test $(FULL_TARGETS) test-xla

test-full-engine: .venv-speculators/.ready
test-full-server: .venv-lm-eval/.ready .venv-clients/.ready
$(FULL_TARGETS): test-full-%: $(READY)
	$(PYTEST) -m 'full and not cuda and not torch_xla' $(FULL_$*) $(SELECT_$*)

test-oldest: .venv-oldest/.ready
	OMP_WAIT_POLICY=passive .venv-oldest/bin/pytest --numprocesses 2 --dist loadgroup

# Each dependency in the series of its lower bound. PyPI's torch 2.9 brings CUDA along: 7 GB.
.venv-oldest/.ready: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --seed --python $(OLDEST_PYTHON) .venv-oldest
	sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2.*/p' pyproject.toml > .venv-oldest/bounds.txt
	$(BIN)/uv pip install --quiet --python .venv-oldest --constraints .venv-oldest/bounds.txt --editable '.[dev]'
	touch $@

# From nothing each time, since the newest moves. The dev extra's Triton would hold torch back.
test-newest: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --editable '.[dev]'
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade-package torch --upgrade-package triton torch
	OMP_WAIT_POLICY=passive .venv-newest/bin/pytest --numprocesses 2 --dist loadgroup

.venv-lm-eval/.ready:
	$(PYTHON) -m venv .venv-lm-eval
	.venv-lm-eval/bin/pip install --quiet torch==2.13.0 'lm_eval[api,hf]'
	touch $@

.venv-clients/.ready:
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet torch==2.13.0 boto3 guidellm langchain langchain-anthropic langchain-openai \
		litellm openai-agents 'pydantic-ai-slim[anthropic,openai]'
	touch $@

.venv-speculators/.ready:
	$(PYTHON) -m venv .venv-speculators
	.venv-speculators/bin/pip install --quiet torch==2.13.0 speculators==0.9.0
	.venv-speculators/bin/pip uninstall --quiet --yes torchaudio torchvision # unused, and built for CUDA
	touch $@

# The torch that the Neuron SDK's xla route has: another 7 GB.
$(XLA_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet torch==2.9.1 torch-xla==2.9.0 hypothesis peft pillow pytest --editable .
	touch $@

test-xla: $(XLA_VENV)/.ready
	PJRT_DEVICE=CPU $(XLA_VENV)/bin/pytest -m torch_xla tests/neuron

# On an instance, in the environment that holds the SDK. The timing runs even if a test fails.
test-neuron:
	$(PYTHON) -m pip install --quiet hypothesis peft pillow pytest
	{ echo '```'; $(PYTHON) -m pytest -m neuron -rfEsx --tb=short tests/neuron 2>&1; echo "status $$?"; echo '```'; } \
		| tee neuron-report.md
	$(PYTHON) -m benchmarks.neuron $(TIMING)
	@grep -qx 'status 0' neuron-report.md

# On any x86 machine, in the environment that holds the SDK.
compile-neuron:
	@command -v neuronx-cc >/dev/null || { echo "compile-neuron needs AWS's compiler: see docs/neuron.md."; exit 1; }
	$(PYTHON) -m pip install --quiet hypothesis pytest
	$(PYTHON) -m pytest -m neuron_compiler -rfEs --tb=short --durations 0 tests/neuron/test_compiler.py

# These two run offline, in an environment that holds torch's CUDA build and this package's dependencies.
# The tests also need pytest, hypothesis, peft and pillow, and pytest-xdist to be quick. A fallback to a slower form fails a test.
test-cuda:
	@$(PYTHON) -c 'import sys, torch, triton; torch.cuda.is_available() or sys.exit("test-cuda needs a GPU, and torch finds none.")'
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m 'cuda and not full' -rfEsx --durations 10 \
		-W 'error:The CUDA kernel' -W "error:A step can't be recorded" -W 'error:The warm-up' \
		$$($(PYTHON) -c 'import xdist' 2>/dev/null && echo --numprocesses logical --maxprocesses 14 --dist worksteal) \
		tests/cuda tests/api/test_forward.py tests/distributed/test_nccl.py tests/quantization/test_kv.py \
		tests/runner/test_batching.py tests/runner/test_features.py tests/runner/test_speculation.py \
		tests/distributed/test_engine.py tests/modeling/test_encoders.py tests/runner/test_images.py \
		tests/runner/test_adapters.py tests/runner/test_draft_heads.py

benchmark-cuda:
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.cuda

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

docs: $(READY)
	$(BIN)/python -m docs.generate

# tqdm warns without ipywidgets, and the kernel without encryption.
notebooks: $(READY)
	$(BIN)/pip install --quiet ipykernel ipywidgets nbconvert
	PATH="$(abspath $(BIN)):$$PATH" jupyter-nbconvert --execute --to notebook --output-dir build/notebooks \
		--KernelManager.transport_encryption=auto notebooks/*.ipynb

benchmark: export RECORD_BENCHMARKS = 1
benchmark: $(READY)
	$(BIN)/python -m benchmarks --plot docs/speed.svg
	$(BIN)/python -m benchmarks --format int8
	$(BIN)/python -m benchmarks --format int4
	$(BIN)/python -m benchmarks --format fp8
	$(BIN)/python -m benchmarks --model wide --format int4 --no-kl
	$(BIN)/python -m benchmarks --avx2
	$(BIN)/python -m benchmarks --avx2 --format int8
	$(BIN)/python -m benchmarks --avx2 --format int4
	$(BIN)/python -m benchmarks --avx2 --model wide --format int4 --no-kl
	$(BIN)/python -m benchmarks --every-build --format int4 --only optimum-ext --no-kl
	$(BIN)/python -m benchmarks.four_bits
	$(BIN)/python -m benchmarks.four_bits --model granite-moe
	$(BIN)/python -m benchmarks.four_bits --model gpt2
	$(BIN)/python -m benchmarks.long
	$(BIN)/python -m benchmarks.long --format int8
	$(BIN)/python -m benchmarks.kv
	$(BIN)/python -m benchmarks.embeddings
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.footprint.quantized
	$(MAKE) wheel
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.sharing
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.server
	$(BIN)/python -m benchmarks.artifacts
	$(BIN)/python -m benchmarks.parallel
	$(BIN)/python -m benchmarks --model granite-moe --no-kl
	$(BIN)/python -m benchmarks --model granite-moe --format int4 --no-kl
	$(BIN)/python -m benchmarks.footprint --model granite-moe
	set -e; for model in qwen3.5 gpt-oss 'deepseek --avx2'; do for format in bf16 int4; do \
		$(BIN)/python -m benchmarks --model $$model --format $$format --no-kl --rounds 1; done; done
	$(MAKE) docs
