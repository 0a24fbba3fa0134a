"""lm-evaluation-harness, in the environment that `make test-full` makes for it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints import SMOL
from tests.server.served import KEY, Served

pytestmark = pytest.mark.full

FACTS = {
    "The capital of France is": ["Paris", "Rome", "cheese"],
    "Two plus two makes": ["four", "five", "a café"],
    "A dog says": ["woof", "meow", "你好"],
    "The opposite of hot is": ["cold", "warm", "soup"],
    "The largest planet is": ["Jupiter", "Mars", "the Moon"],
    "Water freezes at": ["zero degrees", "noon", "100 degrees"],
}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "follow": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False},
    },
}


def evaluate(folder, name, *flags):
    program = Path(os.environ.get("LM_EVAL", ".venv-lm-eval/bin/lm_eval")).absolute()
    tasks = "--include_path", folder, "--tasks", ",".join(TASKS), "--log_samples", "--output_path", folder / name
    environment = os.environ | {"OPENAI_API_KEY": KEY, "HF_DATASETS_CACHE": str(folder / "datasets")}
    done = subprocess.run([program, *map(str, (*tasks, *flags))], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    paths = {task: next((folder / name).rglob(f"samples_{task}_*.jsonl")) for task in TASKS}
    samples = {task: [json.loads(line) for line in path.read_text().splitlines()] for task, path in paths.items()}
    answers = {task: [each for item in samples[task] for each in item["filtered_resps"]] for task in TASKS}
    return answers, json.loads(next((folder / name).rglob("results_*.json")).read_text())["results"]


def test_local_completions_scores_as_transformers_does(tmp_path):
    (tmp_path / "facts.jsonl").write_text("\n".join(json.dumps({"q": q, "choices": each}) for q, each in FACTS.items()))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.jsonl")}}}
    for name, task in TASKS.items():
        metrics = [{"metric": "exact_match" if name == "write" else "acc"}]
        whole = {"task": name, "test_split": "test", "doc_to_text": "q", "metric_list": metrics} | data | task
        (tmp_path / f"{name}.yaml").write_text(json.dumps(whole))
    with Served(tmp_path / "server", SMOL, "--target=cpu", "--torch_dtype=float32") as server:
        options = f"model=tiny,tokenizer={SMOL},base_url={server.url}/v1/completions,num_concurrent=2"
        ours, results = evaluate(
            tmp_path, "ours", "--model=local-completions", "--model_args", options, "--batch_size=4"
        )
    options = f"pretrained={SMOL},dtype=float32"
    theirs, expected = evaluate(tmp_path, "theirs", "--model=hf", "--model_args", options, "--device=cpu")
    assert (results, ours["write"]) == (expected, theirs["write"])
    for task in ("choose", "follow"):
        (scores, is_greedy), (wanted, should_be) = (zip(*each[task], strict=True) for each in (ours, theirs))
        assert (list(map(float, scores)), is_greedy) == (pytest.approx(list(map(float, wanted)), abs=2e-3), should_be)
