"""What a new process imports on its way to the first token."""

import subprocess
import sys

import pytest

# Each takes a large share of the time of importing torch, or leads to one that does.
SLOW_IMPORTS = {
    "accelerate",
    "peft",
    "sympy",
    "torch._dynamo",
    "torch._inductor",
    "torch.distributed.tensor",
    "transformers.generation.utils",
    "transformers.modeling_utils",
    "transformers.models.llama.configuration_llama",
    "triton",
}

GENERATE = """
import sys
from optimum_ext import NeuronModelForCausalLM
model = NeuronModelForCausalLM.from_pretrained(sys.argv[1], target="cpu")
model.generate(**model.tokenizer("Hi", return_tensors="pt"), max_new_tokens=2)
"""
COMMAND = """
import sys
from optimum_ext.cli.main import main
assert main(["generate", "-m", *sys.argv[1:], "--target=cpu", "--prompt=Hi", "--max_new_tokens=2"]) == 0
"""
SERVER = "import optimum_ext.plan.serving, optimum_ext.server.running"


@pytest.fixture(scope="module")
def unavoidable():
    """What comes with transformers' tokenizers. In version 4 that is most of the above."""
    return imports_of("from transformers import AutoTokenizer, Cache, GenerationConfig, LogitsProcessorList")


@pytest.fixture
def slow(unavoidable, model):
    """`model` fills the compile cache."""
    return SLOW_IMPORTS - unavoidable


def imports_of(script, *arguments):
    command = [sys.executable, "-c", f"{script}\nimport sys; print(); print(*sys.modules)", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_the_command_imports_no_compiler_and_no_server(slow, llama):
    assert not imports_of(COMMAND, llama) & {*slow, "fastapi", "llguidance"}


def test_a_chat_with_an_artifact_imports_no_compiler(slow, artifact):
    assert not imports_of(COMMAND, artifact, "--chat") & slow


def test_generate_in_python_imports_no_compiler(slow, llama):
    assert not imports_of(GENERATE, llama) & slow


def test_the_server_imports_no_compiler(slow):
    assert not imports_of(SERVER) & slow
