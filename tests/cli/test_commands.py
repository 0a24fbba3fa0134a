import json
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from optimum_ext import NeuronConfig, NxDNeuronConfig
from optimum_ext.cli import benchmark
from optimum_ext.engine.core import EngineCore
from tests.checkpoints import edit_json, edit_tensors

OPTIMUM_CLI = Path(sys.executable).with_name("optimum-cli")


def continuation(model, reference, text, count):
    ids = model.tokenizer(text, return_tensors="pt").input_ids
    new = reference.generate(ids, max_new_tokens=count)[0, ids.shape[1] :]
    return model.tokenizer.decode(new, skip_special_tokens=True)


def test_optimum_cli_exports_and_generates(llama, model, reference, tmp_path, python):
    done = python(OPTIMUM_CLI, "export", "neuron", "-m", llama, "--batch_size", 4, "out/", cwd=tmp_path)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (0, "Converting weights: 100%")
    done = python(OPTIMUM_CLI, "neuron", "generate", "-m", "out", "--prompt", "Hi", "--max-new-tokens", 9, cwd=tmp_path)
    assert done.stdout == continuation(model, reference, "Hi", 9).replace("\r", "\n") + "\n"
    assert "tokens/s" in done.stderr
    assert python(OPTIMUM_CLI, "export", "neuron", "-m", "./absent", "other", cwd=tmp_path).returncode == 3


def test_beside_optimum_neuron_nothing_is_registered(tmp_path, python):
    (tmp_path / "optimum_neuron-0.4.5.dist-info").mkdir()
    (tmp_path / "optimum_neuron-0.4.5.dist-info/METADATA").write_text("Name: optimum-neuron\nVersion: 0.4.5\n")
    assert "neuron" in python(OPTIMUM_CLI, "export", "--help").stdout
    done = python(OPTIMUM_CLI, "export", "--help", PYTHONPATH=str(tmp_path))
    assert (done.returncode, "neuron" in done.stdout) == (0, False)


@pytest.mark.parametrize("command", ["export", "generate", "chat", "verify", "benchmark"])
def test_help_lists_every_setting_and_loads_no_torch(command, python):
    for program in (("-m", "optimum_ext"), (OPTIMUM_CLI, "neuron")):
        done = python("-X", "importtime", *program, command, "--help")
        assert all(f"--{name}" in done.stdout for name in NxDNeuronConfig.model_fields)
        assert not {"torch", "transformers"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_flags_override_a_preset(cli, llama, tmp_path):
    preset = tmp_path / "preset.yaml"
    preset.write_text("batch_size: 2\nmax_context_length: 300\ncontinuous_batching: yes\npa_num_blocks: 9\n")
    flags = ["--batch-size", 3, "--no-continuous-batching", "--pa_num_blocks", "none", "--num_cores", 1]
    code, out, _ = cli(
        "export",
        "-m",
        llama,
        "--config",
        preset,
        *flags,
        "--context_encoding_buckets",
        "64,128",
        "--json",
        tmp_path / "out",
    )
    config = NeuronConfig.from_pretrained(tmp_path / "out")
    assert (code, config.batch_size, config.max_context_length, config.continuous_batching) == (0, 3, 300, False)
    assert (config.pa_num_blocks, config.context_encoding_buckets) == (None, (64, 128))
    assert json.loads(out)["neuron_config"] == config.model_dump(mode="json")


def test_a_key_is_refused_in_a_preset(cli, llama, tmp_path):
    (tmp_path / "preset.yaml").write_text("key_file: secret\n")
    code, _, err = cli("export", "-m", llama, "--config", tmp_path / "preset.yaml", tmp_path / "out")
    assert (code, "key_file" in err) == (2, True)


def test_an_artifact_is_exported_over_itself_only_with_overwrite(cli, artifact):
    assert cli("export", "-m", artifact, "--sequence_length", 200, artifact)[0] == 2
    assert cli("export", "-m", artifact, "--sequence_length", 200, "--overwrite", artifact)[0] == 0
    config = NeuronConfig.from_pretrained(artifact)
    assert (config.batch_size, config.sequence_length) == (4, 200)


def test_chat_goes_through_the_template(cli, llama, model, reference):
    _, out, _ = cli("generate", "-m", llama, "--chat", "--prompt", "100% {{ x }}", "--max_new_tokens", 6, "--json")
    report = json.loads(out)
    assert report["text"] == continuation(model, reference, "[user] 100% {{ x }}\n[assistant]", 6)
    assert (report["prompt"], report["finish_reason"]) == ("100% {{ x }}", "length")


def test_an_empty_continuation_by_a_chat_model_suggests_chat(cli, llama, model, tmp_path):
    command = "generate", "-m", llama, "--logit_bias", f"{model.tokenizer.eos_token_id}=100"
    _, out, error = cli(*command, "--prompt", "Hi")
    assert (out, "add --chat" in error) == ("\n", True)
    assert "add --chat" not in cli(*command, "--prompt", "Hi", "--chat")[2]
    stopped = "--logit_bias", f"{model.tokenizer.convert_tokens_to_ids('a')}=100", "--stop", "a"
    _, out, error = cli("generate", "-m", llama, "--prompt", "Hi", *stopped)
    assert (out, "add --chat" in error) == ("\n", False)
    (tmp_path / "in.txt").write_text("Hi\nHo\n")
    files = "--input_file", tmp_path / "in.txt", "--output_file", tmp_path / "out.jsonl"
    assert "2 prompts got no text" in cli(*command, *files)[2]


def test_sampling_flags_reach_the_sampler(cli, llama, model):
    def text(*flags):
        return cli("generate", "-m", llama, "--prompt", "Hi", "--max_new_tokens", 8, *flags)[1]

    assert text("--top_p", 0.9, "--seed", 1) == text("--top-p", 0.9, "--seed", 1) != text("--top_p", 0.9, "--seed", 2)
    assert text("--logit_bias", f"{model.tokenizer.convert_tokens_to_ids('a')}=100") == "aaaaaaaa\n"


def test_benchmark_reports_and_plots_each_batch(cli, llama, tmp_path, monkeypatch):
    steps, step = [], EngineCore.step  # on this clock, each step takes one second
    monkeypatch.setattr(EngineCore, "step", lambda core: steps.append(step(core)))
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: len(steps)))
    flags = ["--batch_size", 3, "--prompt_length", 10, "--max_new_tokens", 4, "--runs", 1]
    code, out, _ = cli("benchmark", "-m", llama, *flags, "--json", "--plot", tmp_path / "chart.svg")
    results = json.loads(out)["results"]
    assert (code, [result["batch"] for result in results]) == (0, [1, 2, 3])
    assert list(results[2].values()) == [3, 1, 1, 30, 3]
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
    assert "Peak memory" in cli("benchmark", "-m", llama, *flags)[1]


@pytest.mark.parametrize(
    ("arguments", "spoil", "code", "message"),
    [
        (["export", "--batch_size", "many", "out"], None, 2, "batch_size='many'"),
        (["export", "--ep_degree", 2, "out"], None, 2, "ep_degree=2"),
        (["export", "--task", "translation", "out"], None, 2, "translation"),
        (["export", "--config", "absent.yaml", "out"], None, 2, "absent.yaml"),
        (["export", "--key_file", "key", "out"], None, 2, "key_file"),
        (["export", "--overwrite", "checkpoint"], None, 2, "is not an artifact"),
        (["generate", "--prompt", ""], None, 2, "0 tokens"),
        (["generate", "--prompt", "x" * 600], None, 2, "601 tokens, but sequence_length=512"),
        (["generate", "--prompt", "x", "--temperature", "-1"], None, 2, "temperature"),
        (["benchmark", "--plot", "chart.txt"], None, 2, ".png"),
        (["benchmark", "--prompt_length", 600], None, 2, "sequence_length=512"),
        (["export", "out"], lambda folder: (folder / "tokenizer.json").write_text("{"), 3, "tokenizer.json"),
        (["export", "out"], lambda folder: (folder / "config.json").unlink(), 3, "no config.json"),
        (["export", "out"], lambda folder: edit_tensors(folder, lambda all_: all_.pop("lm_head.weight")), 3, "lm_head"),
        (["export", "out"], lambda folder: edit_json(folder / "config.json", model_type="t5"), 3, "qwen3, qwen3_5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_one_message_with_its_exit_code(arguments, spoil, code, message, cli, checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    if spoil:
        spoil(checkpoint)
    exit_code, out, err = cli(*arguments, "-m", checkpoint)
    (line,) = [line for line in err.splitlines() if not line.startswith(("Loading", "Compiling"))]
    assert (exit_code, out, line.startswith("error: "), message in line) == (code, "", True, True)
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_any_flag_is_also_spelt_with_dashes(cli, monkeypatch):
    seen = []
    monkeypatch.setattr("optimum_ext.cli.main.run", lambda _, arguments: seen.append(arguments))
    cli("generate", "-m", "a_b-c", "--prompt=x-y_z", "--min-new-tokens", 2, "--no-add-special-tokens")
    cli("cache", "cleanup", "--max-size=1GB")
    cli("export", "-m", "model", "--no-weights", "--", "--my-folder")
    generate, cleanup, export = seen
    assert (generate.model, generate.prompt, generate.min_tokens) == ("a_b-c", "x-y_z", "2")
    assert (generate.add_special_tokens, cleanup.max_size) == (False, "1GB")
    assert (export.no_weights, export.output) == (True, "--my-folder")


def test_an_unknown_flag_is_named_with_the_nearest_right_one(cli, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("export", "-m", "model", "--batchsize=2", "out")
    assert "no flag --batchsize. Did you mean '--batch" in capsys.readouterr().err


def test_debug_adds_the_traceback_and_keeps_the_exit_code(cli, artifact):
    (artifact / "weights/head.0.safetensors").unlink()
    code, _, err = cli("generate", "-m", artifact, "--prompt", "Hi", "--debug")
    assert (code, "Traceback" in err) == (4, True)


@pytest.mark.usefixtures("model")
@pytest.mark.full
def test_a_full_disk_exits_5_and_leaves_nothing(llama, tmp_path, python):
    limit = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))"
    done = python("-c", f"{limit}; runpy.run_module('optimum_ext')", "export", "-m", llama, tmp_path / "out")
    (line,) = [line for line in done.stderr.splitlines() if not line.startswith(("Loading", "Running", "Checking"))]
    assert (done.returncode, "is full" in line) == (5, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_nothing(number, llama, tmp_path):
    stall = "import os, runpy, time; os.fsync = lambda _: (print(flush=True), time.sleep(60))"
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job ignores it
    command = [sys.executable, "-c", f"{stall}; {restore}; runpy.run_module('optimum_ext')", "export", "-m", llama]
    with subprocess.Popen([*command, "--enforce_eager", tmp_path / "out"], stdout=-1, stderr=-1, text=True) as process:
        process.stdout.readline()
        assert len(list(tmp_path.iterdir())) == 1
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [])


def test_generate_lists_the_prompt_and_traces_its_steps(cli, llama, draft, model, reference, tmp_path):
    flags = ["--verbose_prompt", "--trace", tmp_path / "new" / "trace.json", "--draft_model", draft, "--json"]
    code, out, err = cli("generate", "-m", llama, "--prompt", "a\n", "--max_new_tokens", 9, *flags)
    report, events = json.loads(out), json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    assert (code, report["text"]) == (0, continuation(model, reference, "a\n", 9))
    ids = model.tokenizer.encode("a\n")
    assert f"3 tokens:\n{ids[0]:7}  '<s>'\n{ids[1]:7}  'a'\n{ids[2]:7}  '\\n'\n" in err
    steps = [event for event in events if event["name"] == "step"]
    assert len(steps) == 9 - report["accepted_tokens"] < 9
    for event in [event for event in events if event["name"] in ("schedule", "draft", "model", "sample")]:
        assert any(step["ts"] <= event["ts"] <= step["ts"] + step["dur"] - event["dur"] for step in steps)
    assert sum(event["args"].get("tokens", 0) for event in events) == 3 + len(steps) - 1 + report["draft_tokens"]
    assert cli("generate", "-m", "./absent", "--prompt", "a", "--trace", tmp_path)[0] == 2
