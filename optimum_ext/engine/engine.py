"""`model.engine`: generation a request at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..errors import InputError
from .core import Core
from .request import Request, RequestOutput
from .sampling_params import SamplingParams
from .text import Detokenizer, Prompt, Tokenizer, is_token_ids, tokenize


@dataclass(frozen=True)
class Stats:
    free_pages: int
    total_pages: int
    preemptions: int
    expert_assignments: int
    """Of prompt tokens to experts, in all layers. They are counted only under a capacity factor."""
    dropped_assignments: int

    @property
    def dropped_share(self) -> float:
        return self.dropped_assignments / max(self.expert_assignments, 1)


def token_list(ids: Any) -> list[int]:
    """No id, one or several, in any container, as a list."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    ids = [] if ids is None else [ids] if isinstance(ids, Integral) else ids
    if not is_token_ids(ids):
        raise InputError(f"Expected a token id or a list of them, not {ids!r:.80}.")
    return [int(token) for token in ids]


class Engine:
    def __init__(
        self,
        core: Core,
        tokenizer: Callable[[], Tokenizer | None],
        generation_defaults: Callable[[], Mapping[str, Any]],
        new_seed: Callable[[], int],
    ) -> None:
        self._core, self._tokenizer, self._defaults, self._new_seed = core, tokenizer, generation_defaults, new_seed
        self._reported: dict[Request, int] = {}  # added requests, with the length that `step` last reported

    @property
    def stats(self) -> Stats:
        core, scheduler = self._core, self._core.scheduler
        return Stats(scheduler.pool.free, scheduler.pool.total, scheduler.preemptions, core.assignments, core.dropped)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        add_special_tokens: bool = True,
    ) -> list[RequestOutput]:
        """Run the prompts to their ends. Each is text, chat messages or token ids; `params` is one, or one each."""
        is_one = isinstance(prompts, str) or getattr(prompts, "ndim", None) == 1
        is_one = is_one or (len(prompts) > 0 and isinstance(prompts[0], Integral | Mapping))
        batch: Sequence[Any] = [prompts] if is_one else prompts
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise InputError(f"There are {len(batch)} prompts and {len(each)} SamplingParams. Give one, or one each.")
        with self._core.owned() as requests:
            for prompt, its_params in zip(batch, each, strict=True):
                requests.append(self._add(prompt, its_params, add_special_tokens))
            self._core.run(requests)
            return [request.output() for request in requests]

    def add_request(
        self, prompt: Prompt, params: SamplingParams | None = None, *, add_special_tokens: bool = True
    ) -> int:
        """Queue a request for `step`, and return its id."""
        with self._core.lock:
            request = self._add(prompt, params, add_special_tokens)
            self._reported[request] = request.prompt_length
        return request.id

    def step(self) -> list[RequestOutput]:
        """Run one step. Returns an output, with all of its tokens so far, for each added request that moved."""
        with self._core.lock:
            self._core.step()
            moved = [request for request, length in self._reported.items() if len(request.tokens) > length]
            for request in moved:
                self._reported[request] = len(request.tokens)
                if request.finish_reason:
                    del self._reported[request]
            return [request.output() for request in moved]

    def abort(self, request_id: int) -> None:
        """Drop a request and free its pages. One that has already ended is left alone."""
        with self._core.lock:
            for request in [request for request in self._reported if request.id == request_id]:
                self._core.remove(request)
                del self._reported[request]

    def has_unfinished(self) -> bool:
        return bool(self._reported)

    def _add(self, prompt: Any, given: SamplingParams | None, add_special_tokens: bool) -> Request:
        if not isinstance(given, SamplingParams | None):
            raise InputError(f"params must be SamplingParams, not a {type(given).__name__}.")
        defaults, tokenizer = self._defaults(), self._tokenizer()
        params = (given or SamplingParams())._completed(defaults)
        is_ids = hasattr(prompt, "tolist") or is_token_ids(prompt)
        if tokenizer is None and (params.stop or not is_ids):
            raise InputError("This model has no tokenizer, so it takes token ids, and neither text nor stop strings.")
        tokens = token_list(prompt) if is_ids or tokenizer is None else tokenize(prompt, tokenizer, add_special_tokens)
        eos = [] if params.ignore_eos else token_list(defaults.get("eos_token_id"))
        seed = params.seed if params.seed is not None else self._new_seed() if params.temperature else 0
        with self._core.lock:
            request = self._core.add(tokens, params, eos, seed)
            request.detokenizer = Detokenizer(tokenizer, tokens, params.stop) if tokenizer is not None else None
        return request
