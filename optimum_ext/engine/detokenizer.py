"""From a request's new tokens to its text, up to a stop string. What has been shown is never taken back."""

from collections.abc import Sequence
from typing import Any

from ..chat.marks import first_atom, without_beginnings
from ..chat.replies import ReplyFormat, ReplyParser, Segment
from .sampling_params import SamplingParams

_CONTEXT = 4  # tokens decoded before the new ones, since a token's text depends on what precedes it


def decode(tokenizer: Any, tokens: Sequence[int], skip_special_tokens: bool) -> str:
    """Decode without the clean-up of spaces before punctuation, which would change what the model wrote."""
    return tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)


class TokenDecoder:
    """Decodes incrementally: gives the text that each token adds to that of the tokens before it."""

    def __init__(self, tokenizer: Any, context: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skips = tokenizer, skip_special_tokens
        self._context = self._end_of(context)
        self._waiting: list[int] = []

    def skipped_text(self, token: int) -> str:
        """The spelling of a special token that the output leaves out, and nothing for any other token."""
        return self.spell([token]) if self._skips and not self.spell([token], skip_special_tokens=True) else ""

    def add(self, token: int) -> str:
        """The text that this token adds, which is empty if it ends in the middle of a character."""
        self._waiting.append(token)
        text = self._text_of(self._waiting)
        if text.endswith("\ufffd" * 2 * _CONTEXT) and len(self._waiting) > 2 * _CONTEXT:
            # Only the last few bytes can still become a character.
            settled, self._waiting = self._waiting[:-_CONTEXT], self._waiting[-_CONTEXT:]
            text, self._context = self._text_of(settled), settled
            return text
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._waiting = self._waiting, []
        return text

    def flush(self) -> str:
        text, self._waiting = self._text_of(self._waiting) if self._waiting else "", []
        return text

    def spell(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return decode(self._tokenizer, tokens, skip_special_tokens)

    def _text_of(self, tokens: list[int]) -> str:
        return self.spell(self._context + tokens)[len(self.spell(self._context)) :]

    def _end_of(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last tokens, from the start of a character: else some tokenizers garble every later byte."""
        shown = [token for token in prompt[-4 * _CONTEXT :] if not self.skipped_text(token)]
        ends = [shown[-_CONTEXT - more :] for more in range(4)]
        return next((end for end in ends if self.spell(end)[:1] != "\ufffd"), ends[0])


class StopStrings:
    """Passes text on up to the first stop string, holding back any tail that may turn out to begin one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, final: bool, may_stop: bool) -> str:
        text, known = self._held + text, len(self._held)
        searched = [(text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops if may_stop]
        if hits := [(at, stop) for at, stop in searched if at >= 0]:
            at, self.found = min(hits)
            self._held = ""
            return text[:at] + self.found if self._include_stop else text[:at]
        passed = text if final else without_beginnings(text, self._stops)
        self._held = text[len(passed) :]
        return passed


class Detokenizer:
    """Builds a request's text. With a `reply` it is a chat's answer, and is also cut into `segments`.

    A chat's stop strings apply to its content, apart from those that hold a special token or a mark, which apply
    anywhere. Skipped special tokens that a stop string or the reply's parser must see are spelt out for them, and are
    taken out of the text afterwards.
    """

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], params: SamplingParams, reply: ReplyFormat | None = None
    ) -> None:
        self._tokenizer, self._prompt, self._params, self._reply = tokenizer, prompt, params, reply
        self._content_stops: Sequence[str] = ()
        self._marks = "\n".join(reply.form.marks) if reply else ""
        if reply and params.stop:
            marks = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
            marks += [tag for tag in map(first_atom, reply.form.marks) if tag[:1] in "<[" and len(tag) > 2]
            self._content_stops = [stop for stop in params.stop if not any(mark in stop for mark in marks)]
        self._reset()

    @property
    def is_chat(self) -> bool:
        return self._reply is not None

    def _reset(self) -> None:
        params, reply = self._params, self._reply
        context = self._prompt if reply is None or reply.continues_text else ()
        self._decoder = TokenDecoder(self._tokenizer, context, params.skip_special_tokens)
        anywhere = [stop for stop in params.stop if stop not in self._content_stops]
        self._stop_anywhere = StopStrings(anywhere, params.include_stop_str_in_output)
        self._stop_in_content = StopStrings(self._content_stops, params.include_stop_str_in_output)
        self._parser = ReplyParser(reply) if reply else None
        self._hidden: set[int] = set()  # offsets in the decoded text
        self._decoded = self._passed = self._released = 0  # characters, at each stage
        self._read = len(self._prompt)
        self._has_ended = False
        self.text = ""
        self.segments: list[Segment] = []
        self.reasoning_tokens = 0
        self._is_interrupted = False

    @property
    def stop_string(self) -> str | None:
        """The stop string that has ended the text."""
        return self._stop_anywhere.found or self._stop_in_content.found

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def read(self, tokens: Sequence[int], finish_reason: str | None = None, ends_with_stop_token: bool = False) -> None:
        """Decode the new ones among `tokens`, which begin with the prompt. After Ctrl-C in here, it starts over."""
        if self._is_interrupted:
            self._reset()
        self._is_interrupted = True
        while self._read < len(tokens) and not self._has_ended:
            self._read += 1
            self.reasoning_tokens += self._parser is not None and self._parser.is_reasoning
            is_stop_token = ends_with_stop_token and self._read == len(tokens)
            self._pass_on(self._decode(tokens[self._read - 1], is_stop_token))
        if finish_reason and not self._has_ended:
            self._pass_on(self._decoder.flush(), finish_reason)
        self._is_interrupted = False

    def _decode(self, token: int, is_stop_token: bool) -> str:
        if is_stop_token and not self._params.include_stop_str_in_output:
            text, hidden = self._decoder.flush(), self._decoder.spell([token])
        elif hidden := self._decoder.skipped_text(token):
            text = ""
        else:
            text = self._decoder.add(token)
        if not (any(hidden in stop for stop in self._params.stop) or hidden in self._marks):
            hidden = ""
        start = self._decoded + len(text)
        self._decoded = start + len(hidden)
        self._hidden.update(range(start, self._decoded))
        return text + hidden

    def _pass_on(self, text: str, finish_reason: str | None = None) -> None:
        may_stop = self._read - len(self._prompt) >= self._params.min_tokens
        text = self._stop_anywhere.feed(text, bool(finish_reason), may_stop)
        if stop := self._stop_anywhere.found:
            finish_reason = "stop"
            if self._params.include_stop_str_in_output:
                end = self._passed + len(text)
                self._hidden.difference_update(range(end - len(stop), end))
        self._passed += len(text)
        final = self._has_ended = bool(finish_reason)
        if self._parser is None:
            self.text += self._without_hidden(text)
            return
        segments = self._parser.feed(text, final, is_cut=bool(stop) or finish_reason == "length")
        if final:
            segments.append(Segment("markup", ""))  # any segment but content releases what is held back
        for segment in segments:
            is_content = segment.kind == "content"
            content = self._stop_in_content.feed(segment.text if is_content else "", not is_content, may_stop)
            self._release(Segment("content", content))
            if self._stop_in_content.found:
                self._has_ended = True
                return
            if not is_content:
                self._release(segment)

    def _release(self, segment: Segment) -> None:
        if (text := self._without_hidden(segment.text)) or segment.call:
            self.text += text
            self.segments.append(segment._replace(text=text))

    def _without_hidden(self, text: str) -> str:
        start, self._released = self._released, self._released + len(text)
        return "".join(character for at, character in enumerate(text, start) if at not in self._hidden)
