import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from optimum_ext.engine.engine import Engine
from tests.checkpoints import build, byte_tokenizer, edit_json
from tests.server.served import greedy_text

EAGER = "--enforce_eager"
PROMPTS = ["One", "[INST] é\u2028你", "{ three }", " four", "Five", "6"]
FORMS = {
    "lines": "\n\n".join(PROMPTS),
    "jsonl": "\n \n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS),
    "array": json.dumps([PROMPTS[0], *({"prompt": each} for each in PROMPTS[1:])], indent=2),
}


@pytest.fixture
def job(cli, llama, tmp_path):
    def run(content, *flags):
        if content is not None:
            (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else content.encode())
        files = "--input_file", tmp_path / "in", "--output_file", tmp_path / "out"
        code, _, error = cli("generate", "-m", llama, *files, "--max_new_tokens", 5, "--ignore_eos", *flags)
        data = (tmp_path / "out").read_bytes() if (tmp_path / "out").exists() else b""
        return code, [json.loads(line) for line in data.decode().splitlines() if line.endswith("}")], error

    return run


@pytest.fixture
def expected(reference):
    return lambda text, count=5: greedy_text(reference, byte_tokenizer().encode(text), count)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_however_saved_gives_transformers_answers_in_order(form, encoding, ending, job, expected):
    code, rows, error = job(f"\n{FORMS[form]}\n".replace("\n", ending).encode(encoding))
    assert (code, "6 of 6" in error) == (0, True), error
    assert [(row["prompt"], row["text"], row["finish_reason"]) for row in rows] == [
        (prompt, expected(prompt), "length") for prompt in PROMPTS
    ]


def test_rows_have_their_own_ids_messages_and_parameters(job, expected):
    messages = [{"role": "user", "content": "Hi"}]
    given = [{"id": "a", "messages": messages, "max_tokens": 20}, {"prompt": "B", "parameters": {"max_new_tokens": 2}}]
    _, (first, second), _ = job("\n".join(map(json.dumps, given)))
    assert (first["id"], first["messages"], first["text"]) == ("a", messages, expected("[user] Hi\n[assistant]", 20))
    assert second["text"] == expected("B", 2)


def test_a_bad_row_is_reported_with_its_line_and_runs_once_mended(job, expected):
    bad = [b'{"prompt": "a', b'{"promt": "a"}', b'{"prompt": "a", "top_p": 2}', b"[1]", b'{"prompt": "\xe9"}']
    lines = [b'{"prompt": "A"}', b"", *bad, json.dumps("x" * 600).encode(), b'{"prompt": "Z"}']
    code, rows, error = job(b"\n".join(lines))
    assert (code, [row.get("line") for row in rows], rows[-1]["text"]) == (2, [None, *range(3, 9), None], expected("Z"))
    assert all(f"line {number}: " in error for number in range(3, 9))
    code, rows, error = job(b"\n".join([lines[0], *[b'"B"'] * 6, lines[-1]]))
    assert (code, [row["text"] for row in rows]) == (0, [expected(each) for each in "ABBBBBBZ"])
    assert "already holds 2 of the 8" in error


def test_what_a_template_or_the_reader_would_swallow_is_a_bad_row(job, expected):
    given = [{"messages": [{"role": "User", "content": "A"}]}, {"prompt": "A", "parameters": {"self": 1}}]
    given += [
        {"prompt": "A", "id": json.loads("[" * 200 + "]" * 200)},
        {"prompt": "A", "parameters": {"max_tokens": None}},
    ]
    code, rows, _ = job("\n".join(map(json.dumps, given)))
    assert (code, [row["text"] for row in rows]) == (2, [None, None, None, expected("A")])
    assert "looks like a JSON array" in job('[\n"A"\n"B"]')[2]


def test_an_arrays_bad_row_is_reported_with_its_line(job):
    code, rows, _ = job('[\n"A", "B",\n\n7]')
    assert (code, [row.get("line") for row in rows]) == (2, [None, None, 4])


@pytest.mark.parametrize(("steps", "torn"), [(0, 0), (7, 0), (12, 1), (12, 30)])
def test_an_interrupted_job_resumes_without_repeating_or_losing_a_row(
    steps, torn, job, expected, monkeypatch, tmp_path
):
    step, add, calls, added = Engine.step, Engine.add_request, iter(range(999)), []

    def interrupted(engine):
        if next(calls) == steps:
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted)
    code, before, _ = job(FORMS["lines"], "--batch_size", 2)
    assert (code, bool(before), len(before) < 6) == (130, steps > 0, True)
    if torn:  # as by a kill in the middle of a write
        (tmp_path / "out").write_bytes((tmp_path / "out").read_bytes()[:-torn])
    monkeypatch.setattr(Engine, "add_request", lambda *a, **k: added.append(a[1]) or add(*a, **k))
    code, rows, _ = job(None)
    assert (code, [(row["prompt"], row["text"]) for row in rows]) == (
        0,
        [(prompt, expected(prompt)) for prompt in PROMPTS],
    )
    assert added == PROMPTS[len(before) - (torn > 1) :]  # a line that lacks only its end is whole


def test_an_output_of_anything_else_is_left_alone(job, draft, tmp_path):
    job("A\nB")
    whole = (tmp_path / "out").read_bytes()
    for content, flags in [("A\nC", ()), ("A", ()), ("A\nB", ("--temperature", 1)), ("A\nB", ("-m", draft))]:
        code, _, error = job(content, *flags)
        assert (code, "can't resume from it" in error, (tmp_path / "out").read_bytes()) == (2, True, whole)
    with FileLock(tmp_path / ".out.optimum-ext-lock"):
        assert "Another job is writing" in job("A\nB")[2]
    (tmp_path / "out").write_text("my notes")
    assert (job("A")[0], (tmp_path / "out").read_text()) == (2, "my notes")
    assert job('{"prompt": "A"}', "--output_file", tmp_path / "in")[0] == 2


def test_extra_keys_are_passed_through_and_none_is_lost_to_a_key_of_the_result(job, expected):
    given = {"prompt": "A", "label": [1], "text": "a", "input_text": "b", "index": 7, "error": "c", "max_tokens": 2}
    code, (row,), _ = job(json.dumps(given), EAGER)
    assert (code, row["index"], row["text"], "error" in row) == (0, 0, expected("A", 2), False)
    passed = {"label": [1], "input_input_text": "a", "input_text": "b", "input_index": 7, "input_error": "c"}
    assert {name: row[name] for name in passed} == passed
    code, rows, error = job(None, EAGER)
    assert (code, rows, "already holds 1 of the 1" in error) == (0, [row], True)


@pytest.mark.parametrize(
    "theirs",
    [
        b'{"index": 0, "name": "mine"}',
        b'{"index": 0, "name": "cut sho',
        b'{"index": 0, "prompt": "A", "text": "mine"}',
        b'{"index": 0, "finish_reason": "error", "error": "mine"}\n',
        b"\0" * 16,
    ],
)
def test_someones_json_is_not_taken_for_a_torn_or_failed_line(theirs, job, tmp_path):
    (tmp_path / "out").write_bytes(theirs)
    code, _, error = job("A", EAGER)
    assert (code, "can't resume from it" in error, (tmp_path / "out").read_bytes()) == (2, True, theirs)


def test_a_rewritten_output_keeps_its_mode(job, tmp_path):
    assert job('{"prompt": 1}\n"B"', EAGER)[0] == 2
    (tmp_path / "out").chmod(0o600)
    assert (job('{"prompt": "A"}\n"B"', EAGER)[0], (tmp_path / "out").stat().st_mode & 0o777) == (0, 0o600)


def test_a_job_is_refused_for_whatever_changes_an_answer_and_says_what(job, checkpoint, tmp_path):
    def edited(name, **changes):
        folder = shutil.copytree(checkpoint, tmp_path / f"{name}-{min(changes)}")
        edit_json(folder / name, **changes)
        return "-m", folder

    assert job('"A"\n{"messages": [{"role": "user", "content": "B"}]}', EAGER)[0] == 0
    whole, other_template = (tmp_path / "out").read_bytes(), shutil.copytree(checkpoint, tmp_path / "template")
    (other_template / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for flags, cause in [
        (("--torch_dtype", "bfloat16"), "row 1 was made with other weights, or another torch_dtype"),
        (("--kv_cache_dtype", "int8"), "kv_cache_dtype"),
        (("--config_overrides", '{"rms_norm_eps": 0.5}'), "config_overrides"),
        (edited("tokenizer.json", post_processor=None), "another tokenizer"),
        (("-m", other_template), "row 2 was made with another prompt, chat template"),
        (("--no-add_special_tokens",), "row 1 was made with another prompt"),
        (edited("generation_config.json", repetition_penalty=2.0), "generation config"),
        (edited("generation_config.json", eos_token_id=9), "generation config"),
        (("--sequence_length", 6), "row 1 ended at 7 tokens in all, but this run's limit for it is 6"),
        (("--max_context_length", 4), "row 2 would now be refused"),
    ]:
        code, _, error = job(None, EAGER, *flags)
        assert (code, cause in error, (tmp_path / "out").read_bytes()) == (2, True, whole), error


def test_a_job_goes_on_under_settings_that_change_no_answer(job, checkpoint, expected):
    edit_json(checkpoint / "config.json", _name_or_path="/moved/here", transformers_version="0")
    assert job("A", EAGER)[0] == 0
    flags = "-m", checkpoint, "--batch_size", 3, "--sequence_length", 64, "--temperature", 0, "--seed", 1
    code, rows, error = job("A\nB", EAGER, *flags)
    assert (code, [row["text"] for row in rows]) == (0, [expected("A"), expected("B")]), error


@pytest.mark.parametrize(
    ("version", "fingerprint"),
    [("0.1", "0ef1ac0658b9a682"), ("0.2", "1dbb551a-5a705e57-3c59b06e-0e46686b-cad702be-1f3fa341")],
)
def test_an_output_that_an_earlier_version_wrote_resumes(version, fingerprint, cli, tmp_path):
    """The fingerprints are as those versions stored them."""
    result = {"index": 0, "prompt": [4, 5], "text": None, "finish_reason": "length", "token_ids": [11, 16, 15]}
    stored = json.dumps(result | {"prompt_tokens": 2, "fingerprint": fingerprint}) + "\n"
    (tmp_path / "in").write_text('{"prompt": [4, 5], "temperature": 0.5, "seed": 3}\n{"prompt": [1, 2, 3]}')
    (tmp_path / "out").write_text(stored)
    files = "--input_file", tmp_path / "in", "--output_file", tmp_path / "out"
    command = "generate", "-m", Path(__file__).parents[1] / "data/format-1/plain", *files, "--target=cpu", EAGER
    assert (cli(*command, "--max_new_tokens", 4)[0], (tmp_path / "out").read_text()) == (2, stored)
    code, _, error = cli(*command, "--max_new_tokens", 3)
    first, second = (tmp_path / "out").read_text().splitlines(keepends=True)
    assert (code, first, json.loads(second)["token_ids"]) == (0, stored, [11, 10, 28])
    assert error.count("checked only for their weights and flags") == (version == "0.1")


def test_a_longer_context_completes_a_job_unless_the_shorter_one_cut_an_answer(job, expected, tmp_path):
    assert job(f"A\n{'x' * 20}", EAGER, "--sequence_length", 16)[0] == 2
    code, rows, _ = job(None, EAGER, "--sequence_length", 32)
    assert (code, [row["text"] for row in rows]) == (0, [expected("A"), expected("x" * 20)])
    (tmp_path / "out").unlink()
    assert [len(row["token_ids"]) for row in job("ABCD", EAGER, "--sequence_length", 8)[1]] == [3]
    code, _, error = job("ABCD\nE", EAGER, "--sequence_length", 32)
    assert (code, "ended at 8 tokens in all" in error) == (2, True)
    assert job(None, EAGER, "--sequence_length", 8)[0] == 0


def test_a_capacity_factor_counts_and_so_does_a_chunk_that_cuts_the_prompt(job, tmp_path):
    build(tmp_path / "mixtral", "mixtral", tokenizer=True, num_local_experts=4)
    capped = EAGER, "-m", tmp_path / "mixtral", "--sequence_length", 32, "--capacity_factor", 1
    changes = (), ("--capacity_factor", 2), ("--prefill_chunk_size", 4), ("--sequence_length", 48)
    assert [job("ABCDEFGH", *capped, *change)[0] for change in changes] == [0, 2, 2, 0]


def test_a_prefill_only_job_gives_each_first_token_with_its_logprobs(job, reference):
    code, (row,), _ = job("Hi", "--role", "prefill", "--max_new_tokens", 1, "--logprobs", 0)
    best = reference(torch.tensor([byte_tokenizer().encode("Hi")])).logits[0, -1].log_softmax(-1).max(0)
    assert (code, row["logprobs"]) == (0, [{str(int(best.indices)): pytest.approx(float(best.values), abs=2e-3)}])
