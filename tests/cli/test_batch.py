import json

import pytest
import torch
from filelock import FileLock

from optimum_ext.engine.engine import Engine
from tests.checkpoints import byte_tokenizer
from tests.server.served import greedy_text

PROMPTS = ["One", "[INST] é\u2028你", "{ three }", " four", "Five", "6"]
FORMS = {
    "lines": "\n\n".join(PROMPTS),
    "jsonl": "\n \n".join(json.dumps({"prompt": own}, ensure_ascii=False) for own in PROMPTS),
    "array": json.dumps([PROMPTS[0], *({"prompt": own} for own in PROMPTS[1:])], indent=2),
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
        (own, expected(own), "length") for own in PROMPTS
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
    assert (code, [row["text"] for row in rows]) == (0, [expected(own) for own in "ABBBBBBZ"])
    assert "already holds 2 of the 8" in error


def test_what_a_template_or_the_reader_would_swallow_is_a_bad_row(job, expected):
    given = [{"messages": [{"role": "User", "content": "A"}]}, {"prompt": "A", "self": 1}]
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
    assert (code, [(row["prompt"], row["text"]) for row in rows]) == (0, [(own, expected(own)) for own in PROMPTS])
    assert added == PROMPTS[len(before) - bool(torn) :]


def test_an_output_of_anything_else_is_left_alone(job, draft, tmp_path):
    job("A\nB")
    whole = (tmp_path / "out").read_bytes()
    for content, flags in [("A\nC", ()), ("A", ()), ("A\nB", ("--temperature", 1)), ("A\nB", ("-m", draft))]:
        code, _, error = job(content, *flags)
        assert (code, "isn't this job's output" in error, (tmp_path / "out").read_bytes()) == (2, True, whole)
    with FileLock(tmp_path / ".out.lock"):
        assert "Another job is writing" in job("A\nB")[2]
    (tmp_path / "out").write_text("my notes")
    assert (job("A")[0], (tmp_path / "out").read_text()) == (2, "my notes")
    assert job('{"prompt": "A"}', "--output_file", tmp_path / "in")[0] == 2


def test_a_prefill_only_job_gives_each_first_token_with_its_logprobs(job, reference):
    code, (row,), _ = job("Hi", "--role", "prefill", "--max_new_tokens", 1, "--logprobs", 0)
    best = reference(torch.tensor([byte_tokenizer().encode("Hi")])).logits[0, -1].log_softmax(-1).max(0)
    assert (code, row["logprobs"]) == (0, [{str(int(best.indices)): pytest.approx(float(best.values), abs=2e-3)}])
