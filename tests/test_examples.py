"""The manual's examples, a page at a time and as they are written. Tiny models stand under the names that they use."""

import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

import optimum_ext
from optimum_ext.modeling import registry
from tests.checkpoint.test_adapters import adapt
from tests.checkpoints import SMOL, build, prompt
from tests.distributed.test_torchrun import free_port
from tests.encoders import build_for, build_sentences
from tests.families import build_family
from tests.pages import PAGES, ROOT, arguments_of, examples
from tests.published import FORMATS, publish
from tests.vision import build_with_vision, picture

# These are the tests and benchmarks themselves, or need a GPU or a second host. test_torchrun.py runs what plan prints.
# test_installing.py installs the platform wheel, and test_deploy.py runs the steps of deploy/.
NOT_RUN = r"docker |kubectl |python deploy/|pip install dist/|make |\S*=\S+ \.venv/|\.venv/|torchrun |.*--target cuda"
DATA = ROOT / "tests/data"


def to_run(page):
    return [(language, text) for language, text in examples(page) if not re.match(NOT_RUN, text)]


def lay_out(text, here, hub, llama):
    """What the page takes the reader to have."""
    for name in (SMOL, SMOL.replace("135M", "360M")):
        hub.put(name, llama)
    hub.put("microsoft/Phi-3.5-MoE-instruct", DATA / "phi-3.5-moe")
    for name in ("MODEL", "SOURCE"):
        shutil.copytree(llama, here / name)
    build(here / "my-model-gptq-int4", intermediate_size=96)
    publish(here / "my-model-gptq-int4", FORMATS["gptq"])
    shutil.copytree(DATA / "optimum-neuron/0.4.5", here / "an-optimum-neuron-export")
    for name in ("support.txt", "sample.txt", "held-out.txt"):
        (here / name).write_text("Answer kindly, and in as few words as will do.")
    (here / "questions.jsonl").write_text("".join(re.findall(r"```json\n(.*?)```", text, re.S)))
    if "granite-3.1" in text:
        build_family(here / "granitemoe", "granitemoe", tokenizer=True)
        hub.put("ibm-granite/granite-3.1-1b-a400m-instruct", here / "granitemoe")
    if "my-adapter/" in text:
        adapt(here / "path/to", build(here / "path/to/base", tokenizer=True))
        (here / "path/to/adapter").rename(here / "my-adapter")
    if "replit-config/" in text:
        build_family(here / "qwen", "qwen2")
        build_family(here / "replit-config", "mpt", tokenizer=True)
        for name in ("model.safetensors", "tokenizer.json"):
            (here / "replit-config" / name).rename(here / name)
    if "MiniLM" in text:
        hub.put("sentence-transformers/all-MiniLM-L6-v2", build_sentences(here / "sentences")[0])
        build_for(here / "reranker", task="text-classification", num_labels=1)
        hub.put("cross-encoder/ms-marco-MiniLM-L6-v2", here / "reranker")
    if "photo.png" in text:
        build_with_vision(here / "vision", "idefics3")
        hub.put("HuggingFaceTB/SmolVLM-256M-Instruct", here / "vision")
        picture(0).save(here / "photo.png")
    if "olmo2" in text:
        build(here / "path/to/an/olmo2/checkpoint", "olmo2")


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning")  # lengths and devices that the tiny models and this machine lack
@pytest.mark.parametrize("page", [page for page in PAGES if to_run(page)], ids=lambda path: str(path.relative_to(ROOT)))
def test_the_examples_run(page, llama, hub, machine, compile_cache, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(compile_cache))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    monkeypatch.setattr(registry, "_REGISTERED", {})
    lay_out(page.read_text(), tmp_path, hub, llama)
    machine.install("xla")
    names = {name: getattr(optimum_ext, name) for name in optimum_ext.__all__} | {"torch": torch, "checkpoint": llama}
    model = names["model"] = optimum_ext.NeuronModelForCausalLM.from_pretrained(llama, sequence_length=512)
    names |= {"inputs": {"input_ids": prompt(5)}, "input_ids": prompt(5), "instructions": "Be kind."}
    if page.name != "python.md":
        model.save_pretrained("smol")
    ports = {port: str(free_port()) for port in ("8080", "8081", "8082")}
    with ExitStack() as servers:
        for language, text in to_run(page):
            text = re.sub("808[012]", lambda found: ports[found[0]], text)
            if language == "python":
                exec(text, names)
            elif text == "pip install ./modeling":  # test_registry.py really installs it
                runpy.run_path(ROOT / "modeling/optimum_ext_olmo2.py")
            elif not text.startswith("optimum-cli"):
                strict = text if "%{http_code}" in text else text.replace("curl ", "curl --fail-with-body ")
                subprocess.run(strict, shell=True, check=True)
            elif (arguments := arguments_of(text))[0] == "serve":
                serve(servers, ["serve", "--port", 0 if "--role" in text else ports["8080"], *arguments[1:]])
            else:
                if arguments[0] == "export" and "--overwrite" not in arguments:
                    shutil.rmtree(arguments[-1], ignore_errors=True)
                code, _, error = cli(*arguments)
                assert code == 0, f"{text}\n{error}"


def serve(servers, arguments):
    command = [sys.executable, "-m", "optimum_ext", *map(str, arguments), "--json"]
    server = servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    servers.callback(server.terminate)
    assert json.loads(server.stdout.readline())["url"]
