"""The arithmetic of `make benchmark-cuda`, on given speeds and a given clock."""

import pytest

from benchmarks.cuda import engines
from benchmarks.cuda.__main__ import Result, run_engine, table


def test_decode_is_timed_without_its_prompt(monkeypatch):
    now = [0.0]

    def generate(prompts, new_tokens):  # a millisecond for each token of a prompt, and 5 for each later step
        now[0] += 0.001 * sum(map(len, prompts)) + 0.005 * (new_tokens - 1)

    monkeypatch.setattr(engines, "perf_counter", lambda: now[0])
    assert dict(engines.speeds(generate, 1)) == pytest.approx({"decode": 200, "batch 32": 6400, "prefill": 1000})


def test_each_workload_is_compared_with_the_fastest_peer_that_finished_it():
    results = {
        "bf16": Result({"decode": 150, "batch 32": 4000, "prefill": 9000}, None),
        "int4": Result({"decode": 300}, "failed with status 1"),
        "transformers": Result({"decode": 50, "batch 32": 1000}, "failed with status 1"),
        "transformers-compiled": Result({"decode": 100}, "was stopped after 200 seconds"),
    }
    lines = list(table("llama-8b", results, size=15 * 10**9, limit=3e12))
    assert "| optimum-ext, bf16 | 150 (1.50x) | 4,000 (4.00x) | 9,000 | 75% |" in lines
    assert "| optimum-ext, int4 | 300 (3.00x) | not measured | not measured |  |" in lines
    assert "- transformers-compiled was stopped after 200 seconds." in lines


def test_an_engine_with_no_time_left_is_stopped(tmp_path):
    assert run_engine("bf16", tmp_path, 1, seconds=0, device="cpu") == ({}, "was stopped after 0 seconds")
