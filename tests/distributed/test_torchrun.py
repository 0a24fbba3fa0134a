"""The same commands under torchrun, on one node and on two that meet on loopback."""

import json
import os
import shlex
import socket
import subprocess
import sys

import pytest
import torch

from tests.checkpoints import byte_tokenizer, edit_json, edit_tensors, prompt, reference_steps
from tests.distributed.processes import in_a_step, spoil_rank

ANSWER = ["--prompt", "Why?", "--max_new_tokens", 8, "--ignore_eos", "--json"]
EAGER = ["--target", "cpu", "--enforce_eager", "--sequence_length", 64]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_all(commands, environments=None):
    """At once. Each one's exit code, stdout and stderr."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, *map(str, command)], env=os.environ | each, **options)
        for command, each in zip(commands, environments or [{}] * len(commands), strict=True)
    ]
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return [(process.returncode, *each) for process, each in zip(processes, outputs, strict=True)]


def as_hosts(*arguments, world_size=2, **environment):
    """A rank a host, with torchrun's environment and without its seconds of imports."""
    shared = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **environment}
    commands = [["-m", "optimum_ext", "generate", *EAGER, *ANSWER, *argument] for argument in arguments]
    return run_all(commands, [shared | {"RANK": str(rank)} for rank in range(len(commands))])


@pytest.fixture(scope="module")
def answer(reference):
    return reference_steps(reference, torch.tensor([byte_tokenizer().encode("Why?")]), 8)[0]


@pytest.mark.parametrize(
    "flags",
    [["--tp_degree=2"], pytest.param(["--tp_degree=2", "--pp_degree=2", "--vocab_parallel"], marks=pytest.mark.full)],
    ids=" ".join,
)
def test_two_nodes_run_the_commands_that_plan_prints_and_answer_as_one_process(flags, llama, answer, cli):
    report = json.loads(
        cli("plan", "-m", llama, "--nnodes=2", "--json", "--target=cpu", "--require_compiled", *flags)[1]
    )
    port, commands = str(free_port()), []
    for command in report["commands"]:
        words = shlex.split(
            command.replace("HOST_0", "127.0.0.1").replace("--master_port 29500", f"--master_port {port}")
        )
        commands.append(["-m", "torch.distributed.run", *words[1:-2], *ANSWER])
    (code, output, error), (other_code, other_output, other_error) = run_all(commands)
    assert (code, other_code, other_output) == (0, 0, ""), error + other_error
    assert (json.loads(output)["token_ids"], "Loading" in other_error) == (answer, False)


@pytest.mark.full
def test_an_export_and_a_script_join_the_ranks_of_one_node(llama, answer, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", "--nproc_per_node=2", "--master_port"]
    export = ["-m", "optimum_ext", "export", "-m", llama, *EAGER, "--pp_degree=2", "--json", tmp_path / "artifact"]
    ((code, output, error),) = run_all([[*torchrun, free_port(), *export]])
    assert (code, json.loads(output or "{}").get("validation", {}).get("passed")) == (0, True), error
    (tmp_path / "script.py").write_text(
        "import sys, optimum_ext as ext\n"
        "model = ext.NeuronModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "print(model.engine.generate('Why?', ext.SamplingParams(max_tokens=8, ignore_eos=True))[0].token_ids)\n"
    )
    ((code, output, error),) = run_all([[*torchrun, free_port(), tmp_path / "script.py", tmp_path / "artifact"]])
    assert (code, output) == (0, f"{answer}\n"), error


@pytest.mark.full
def test_a_batch_job_has_its_files_on_rank_0_alone(llama, answer, tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0/in.txt").write_text("Why?\nWhy?\n")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = ["-m", "optimum_ext", "generate", "-m", llama, "--tp_degree=2", *EAGER, *ANSWER[2:]]
    commands = [
        [*job, f"--input_file={tmp_path}/{rank}/in.txt", f"--output_file={tmp_path}/{rank}/out"] for rank in "01"
    ]
    (code, output, error), other = run_all(commands, [shared | {"RANK": rank} for rank in "01"])
    assert (code, other[:2]) == (0, (0, "")), error + other[2]
    results = map(json.loads, (tmp_path / "0/out").read_text().splitlines())
    assert [result["token_ids"] for result in results] == [answer] * 2
    assert (json.loads(output)["rows"], (tmp_path / "1").exists()) == (2, False)


@pytest.mark.full
def test_ranks_with_different_settings_refuse_to_start(llama):
    for code, output, error in as_hosts(*(["-m", llama, "--tp_degree=2", "--batch_size", size] for size in (1, 2))):
        assert (code, output, "Rank 1 has another batch_size than rank 0: 2, not 1" in error) == (2, "", True), error


@pytest.mark.parametrize("kind", ["checkpoint", pytest.param("artifact", marks=pytest.mark.full)])
def test_stages_with_different_weights_refuse_to_start(kind, llama, checkpoint, eager, tmp_path):
    edit_tensors(checkpoint, lambda all_: all_["model.layers.1.mlp.up_proj.weight"][0].mul_(2))
    folders = [llama, checkpoint]
    for index, folder in enumerate(folders if kind == "artifact" else ()):
        folders[index] = tmp_path / str(index)
        eager(folder).save_pretrained(folders[index], disable_validation=True)
    message = "has another artifact" if kind == "artifact" else "has other weights than rank 0, such as model.layers.1"
    for code, _, error in as_hosts(*(["-m", folder, "--pp_degree=2"] for folder in folders)):
        assert (code, f"Rank 1 {message}" in error) == (2, True), error


@pytest.mark.full
@pytest.mark.parametrize(
    ("statement", "message"), [("os._exit(9)", "Rank 1 has died"), ("time.sleep(600)", "Rank 1 hung")]
)
def test_another_hosts_failure_is_named_and_ends_every_rank(statement, message, llama, tmp_path):
    path, flags = spoil_rank(tmp_path, 1, *in_a_step(statement)), ["-m", llama, "--tp_degree=3", "--worker_timeout=20"]
    results = as_hosts(flags, flags, flags, world_size=3, PYTHONPATH=path)
    assert (results[0][0], results[2][0], message in results[0][2]) == (7, 7, True), results


def test_a_rank_that_never_joins_is_named(llama, cli, monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}.items():
        monkeypatch.setenv(name, str(value))
    code, _, error = cli("generate", "-m", llama, *EAGER, *ANSWER, "--tp_degree=2", "--worker_timeout=0.5")
    assert (code, "Rank 1 didn't join within worker_timeout=0.5" in error) == (7, True), error
    code, _, error = cli("generate", "-m", llama, *EAGER, *ANSWER, "--tp_degree=4")
    assert (code, "make 4 ranks, but torchrun started 2" in error) == (2, True), error
    code, _, error = cli("generate", "-m", llama, *EAGER, *ANSWER)
    assert (code, "Use degrees whose product is 2" in error) == (2, True), error


@pytest.mark.full
@pytest.mark.parametrize("command", ["generate", "batch", "chat", "serve"])
def test_a_rank_that_fails_before_it_joins_is_not_waited_for(command, llama, tmp_path):
    (tmp_path / "in.txt").write_text("Why?")
    words = {
        "generate": ["generate", *ANSWER],
        "batch": ["generate", "--input_file", tmp_path / "in.txt", "--output_file", tmp_path / "out.jsonl"],
        "chat": ["chat"],
        "serve": ["serve", "--port=0"],
    }[command]
    port, commands = free_port(), []
    for node, folder in enumerate((llama, tmp_path / "absent")):
        torchrun = ["--nnodes=2", f"--node_rank={node}", "--master_addr=127.0.0.1", f"--master_port={port}"]
        ours = ["-m", "optimum_ext", *words, "-m", folder, "--tp_degree=2", "--worker_timeout=30", *EAGER]
        commands.append(["-m", "torch.distributed.run", *torchrun, *ours])
    assert f"Rank 1 failed: The folder {tmp_path / 'absent'} doesn't exist" in run_all(commands)[0][2]


WITH_LITTLE_MEMORY = """
import json, sys, torch
from optimum_ext import NeuronModelForCausalLM
from optimum_ext.backends import backend

backend.host_memory = lambda: (1 << 29) + int(sys.argv[2]) * 10**6
with NeuronModelForCausalLM.from_pretrained(sys.argv[1], target="cpu", enforce_eager=True, tp_degree=2) as model:
    output = model.generate(torch.tensor(json.loads(sys.argv[3])), max_new_tokens=2, eos_token_id=None)
    print(json.dumps([model.neuron_config.sequence_length, output[0, -2:].tolist()]))
"""


@pytest.mark.full
def test_hosts_that_differ_in_memory_agree_on_the_shorter_length(checkpoint, reference):
    edit_json(checkpoint / "config.json", max_position_embeddings=131_072)
    shared, ids = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}, prompt(4200)
    commands = [["-c", WITH_LITTLE_MEMORY, checkpoint, megabytes, ids.tolist()] for megabytes in (1000, 20)]
    (code, output, error), other = run_all(commands, [shared | {"RANK": str(rank)} for rank in range(2)])
    assert (code, other[0]) == (0, 0), error + other[2]
    length, tokens = json.loads(output)
    assert 5_000_000 < length * 192 < 20_000_000  # a token's KV on a rank is 192 bytes
    assert (tokens, f"sequence_length={length}." in error) == (reference_steps(reference, ids, 2)[0], True)
