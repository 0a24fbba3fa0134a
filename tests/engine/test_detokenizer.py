import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from optimum_ext import SamplingParams
from optimum_ext.chat.replies import ReplyFormat, calls_of
from optimum_ext.engine.detokenizer import Detokenizer
from tests.chat.tokenizers import CHATML, INSTRUCT, KINDS, make_tokenizer
from tests.checkpoints import byte_tokenizer

BYTES = make_tokenizer("byte-level", CHATML)
CHAT = ReplyFormat()


def read(tokenizer, prompt, new, reply=None, ends_with_stop_token=False, **params):
    """The detokenizer after a token at a time. Its text must only ever have grown."""
    prompt, new = (
        tokenizer.encode(each, add_special_tokens=False) if isinstance(each, str) else each for each in (prompt, new)
    )
    detokenizer = Detokenizer(tokenizer, prompt, SamplingParams(**params), reply)
    for end in range(1, len(new) + 1):
        before, is_last = detokenizer.text, end == len(new)
        detokenizer.read(prompt + new[:end], "stop" if is_last else None, ends_with_stop_token and is_last)
        assert detokenizer.text.startswith(before)
        assert "\ufffd" not in detokenizer.text
    return detokenizer


@pytest.mark.parametrize(
    ("stop", "expected"), [((), "é中😀 END!"), (("END", "ENDS"), "é中😀 "), (("D!?",), "é中😀 END!")]
)
def test_streamed_text_only_grows_and_splits_no_character(stop, expected):
    assert read(BYTES, "a: ", "é中😀 END!", stop=stop).text == expected


def test_a_prompt_that_ends_in_fallback_bytes_does_not_spoil_those_that_follow():
    tokenizer = make_tokenizer("sentencepiece", INSTRUCT)
    assert read(tokenizer, "a😀\n", tokenizer.encode("\n😀")[1:]).text == "\n😀"


@pytest.mark.parametrize("kind", KINDS[:4])
@settings(max_examples=50)
@given(st.lists(st.sampled_from([" Good", " day", " ", "\n", "<|im_end|>", "<think>", "</think>", "."])), st.booleans())
def test_a_chats_text_is_what_the_tokenizers_decode_gives(kind, words, skips):
    tokenizer = make_tokenizer(kind, INSTRUCT)
    new = tokenizer.encode("".join(words), add_special_tokens=False)
    text = read(tokenizer, "[INST] Hi[/INST]", new, CHAT, skip_special_tokens=skips).text
    assert text == tokenizer.decode(new, skip_special_tokens=skips, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(
    ("reply", "expected"), [(CHAT, "Good day"), (None, " Good day"), (ReplyFormat(continues_text=True), " Good day")]
)
def test_only_a_continuation_keeps_sentencepieces_first_space(reply, expected):
    tokenizer = make_tokenizer("sentencepiece", INSTRUCT)
    new = tokenizer.convert_tokens_to_ids(["▁Good", "▁day"])
    assert read(tokenizer, "[INST] Hi[/INST]", new, reply).text == expected


@pytest.mark.parametrize("reply", [None, CHAT, ReplyFormat(opens_reasoning=True)])
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"stop": "<|im_end|>"}, "a\n"),
        ({"stop": "\n<|im_end|>b"}, "a"),
        ({"stop": "<|im_end|>", "include_stop_str_in_output": True}, "a\n<|im_end|>"),
        ({"stop": "<|im_end|>c"}, "a\nb"),
        ({"stop": "im_end"}, "a\nb"),
        ({"stop": "<|im_end|>", "min_tokens": 4}, "a\nb"),
        ({"skip_special_tokens": False}, "a\n<|im_end|>b"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(params, expected, reply):
    assert read(BYTES, "x", "a\n<|im_end|>b", reply, **params).text == expected


@pytest.mark.parametrize(
    ("last", "includes", "skips", "shown"),
    [
        ("!", False, True, ""),
        ("!", True, True, "!"),
        ("</s>", True, True, ""),
        ("</s>", True, False, "</s>"),
        ("</s>", False, False, ""),
    ],
)
def test_the_token_that_ends_the_output_is_shown_as_in_vllm(last, includes, skips, shown):
    params = {"include_stop_str_in_output": includes, "skip_special_tokens": skips}
    assert read(BYTES, "x", f"a{last}", ends_with_stop_token=True, **params).text == f"a{shown}"


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("opening", ["<think>", "\n\n<think>", ""])
def test_a_chats_stop_strings_apply_to_its_content(opening, is_special):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(mark, special=is_special) for mark in ("<think>", "</think>")])
    kept = f"{opening}One.\n\nTwo.\n\n</think>\n\nThree."
    detokenizer = read(tokenizer, "x", f"{kept}\n\nFour.", ReplyFormat(opens_reasoning=not opening), stop="\n\n")
    assert detokenizer.text == tokenizer.decode(tokenizer.encode(kept), skip_special_tokens=True)
    parts = [
        "".join(each.text for each in detokenizer.segments if each.kind == kind) for kind in ("reasoning", "content")
    ]
    assert (parts, detokenizer.stopped) == (["One.\n\nTwo.", "Three."], True)


@pytest.mark.parametrize("beginning", ['{"name": "Ada"}', "Hi", ""])
def test_text_that_might_have_led_to_a_call_soon_meets_its_stop_string(beginning):
    tokens = BYTES.encode(beginning + "\n" * 18, add_special_tokens=False)
    detokenizer = Detokenizer(BYTES, [], SamplingParams(stop="\n"), ReplyFormat(tools={"f": {}}))
    detokenizer.read(tokens)
    assert (detokenizer.stopped, detokenizer.text) == (True, beginning)


def test_a_run_of_stray_bytes_isnt_held_back_and_spoils_nothing():
    tokens = BYTES.encode("é", add_special_tokens=False)[1:] * 50 + BYTES.encode("😀!", add_special_tokens=False)
    detokenizer = Detokenizer(BYTES, [], SamplingParams())
    detokenizer.read(tokens[:50])
    assert len(detokenizer.text) > 40
    detokenizer.read(tokens, "length")
    assert detokenizer.text == BYTES.decode(tokens)


def test_a_raw_prompts_stop_strings_apply_to_all_of_its_text():
    assert read(BYTES, "x", "<think>One.\n\nTwo.", stop="\n\n").text == "<think>One."


@pytest.mark.parametrize(("stop", "calls"), [("\n", 2), ("</tool_call>", 1)])
def test_only_a_stop_string_that_names_a_mark_applies_to_calls(stop, calls):
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\n'
    segments = read(BYTES, "x", call * 2, ReplyFormat(tools={"f": {}}), stop=stop).segments
    assert calls_of(segments) == [("f", "{}")] * calls
    assert {segment.kind for segment in segments} == {"markup"}


@pytest.mark.parametrize("interrupted", range(8))
def test_after_ctrl_c_in_the_middle_of_a_token_the_text_is_the_same(interrupted, monkeypatch):
    tokens, calls, release = BYTES.encode("<think>é</think>ab END c"), itertools.count(), Detokenizer._release

    def interrupting(self, segment):
        if next(calls) == interrupted:
            raise KeyboardInterrupt
        release(self, segment)

    monkeypatch.setattr(Detokenizer, "_release", interrupting)
    detokenizer = Detokenizer(BYTES, tokens[:1], SamplingParams(stop="END"), CHAT)
    with pytest.raises(KeyboardInterrupt):
        detokenizer.read(tokens)
    detokenizer.read(tokens)
    assert detokenizer.text == "<think>é</think>ab "
