import io
import json

import pytest
import torch

from optimum_ext.engine.engine import Engine
from tests.families import build_family

SYSTEM = "Be brief, é.\nAlways."


@pytest.fixture
def chat(cli, llama, monkeypatch):
    def run(typed, *flags, terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(typed if isinstance(typed, bytes) else typed.encode()))
        stdin.isatty = lambda: terminal
        monkeypatch.setattr("sys.stdin", stdin)
        code, out, err = cli("chat", "-m", llama, "--max_new_tokens", 6, "--pa_block_size", 4, "--json", *flags)
        return code, json.loads(out)["turns"] if out else None, err

    return run


@pytest.fixture
def assert_answers(model, reference):
    def check(turns, system=None):
        messages = []
        for turn in turns:
            messages = [*messages[2 * turn["dropped_turns"] :], {"role": "user", "content": turn["prompt"]}]
            whole = [{"role": "system", "content": system}] * bool(system) + messages
            text = model.tokenizer.apply_chat_template(whole, tokenize=False)
            ids = torch.tensor([model.tokenizer.encode(text, add_special_tokens=False)])
            assert turn["token_ids"] == reference.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist()
            messages.append({"role": "assistant", "content": turn["text"]})

    return check


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_turn_reuses_the_kv_of_those_before(encoding, chat, assert_answers):
    code, turns, _ = chat("Hi\r\n\r\nAnd {{ then }}?\r\nBye".encode(encoding))
    assert (code, [turn["prompt"] for turn in turns]) == (0, ["Hi", "And {{ then }}?", "Bye"])
    assert_answers(turns)
    assert [turn["cached_tokens"] for turn in turns] == [0, *(turn["prompt_tokens"] // 4 * 4 for turn in turns[:2])]
    assert {turn["cached_tokens"] for turn in chat("Hi\nBye", "--no-is_prefix_caching")[1]} == {0}


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt(chat, assert_answers, tmp_path):
    (tmp_path / "system").write_bytes(f"{SYSTEM}\n".replace("\n", "\r\n").encode("utf-16"))
    _, turns, err = chat("One\nTwo\nThree\nFour", "--sequence_length", 120, "--system_prompt_file", tmp_path / "system")
    assert [turn["dropped_turns"] for turn in turns] == [0, 0, 1, 1]
    assert err.count("the oldest turn was dropped") == 2
    assert min(turn["cached_tokens"] for turn in turns) >= len(SYSTEM)
    assert_answers(turns, SYSTEM)


def test_a_system_prompt_pinned_in_both_of_longropes_regimes_leaves_less_room(chat, tmp_path):
    build_family(tmp_path / "model", "phi3", tokenizer=True)
    (tmp_path / "system").write_text("No.")  # short of the threshold
    flags = "-m", tmp_path / "model", "--sequence_length", 84, "--system_prompt_file", tmp_path / "system"
    code, turns, _ = chat("One\nTwo\nThree\nFour", *flags)
    assert (code, [turn["dropped_turns"] for turn in turns]) == (0, [0, 1, 1, 1])
    assert chat("One\nTwo", *flags[2:])[1][1]["dropped_turns"] == 0


def test_a_prefix_file_keeps_the_system_prompt_across_restarts(chat, assert_answers, tmp_path):
    system, prefix = ("--system_prompt_file", tmp_path / "system"), ("--prefix_file", tmp_path / "prefix")
    assert chat("Hi", *prefix)[0] == 2
    for text, flags, writes in [
        (SYSTEM, system, True),
        (SYSTEM, system, False),
        (SYSTEM, (), False),
        ("No.", system, True),
    ]:
        system[1].write_text(text)
        _, turns, err = chat("Hi", *flags, *prefix)
        assert ("Writing" in err, turns[0]["cached_tokens"] > len(text)) == (writes, True)
        assert_answers(turns, text)
    code, _, err = chat("Hi", *system, "--prefix_file", system[1])
    assert (code, "not a saved prefix" in err, system[1].read_text()) == (2, True, "No.")


def test_in_a_terminal_neither_ctrl_c_nor_an_overlong_message_ends_the_conversation(chat, monkeypatch):
    step, calls = Engine.step, iter(range(999))

    def interrupted(engine):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted)
    code, turns, err = chat(f"Hi\n{'x' * 600}\nBye\n", terminal=True)
    assert (code, [len(turn["token_ids"]) for turn in turns], "error: The prompt is too long" in err) == (
        0,
        [2, 6],
        True,
    )
    assert chat("x" * 600)[0] == 2
