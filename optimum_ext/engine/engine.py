"""`model.engine`: generation a request at a time."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..chat.conversation import ChatOptions, Encoded
from ..chat.grammars import read_answer
from ..chat.images import ImageExpander, PromptImage
from ..errors import IncompatibleConfigError, InputError
from .adapters import BASE, LoadedAdapter, digest_of
from .admission import check_tokens, under_grammar
from .core import EngineCore, Stats
from .detokenizer import Detokenizer
from .executor import Want
from .images import ImageRun
from .request import Drafter, HostSampler, Request, RequestOutput
from .sampling_params import SamplingParams
from .text import Prompt, is_messages, is_one_prompt, token_list, tokenize, tokenize_prefix

if TYPE_CHECKING:
    from ..chat.constraints import Guidance, Mask

FileName = str | os.PathLike[str]
Json = Mapping[str, Any]

_HOST_ONLY = {"response_format": None, "structured_outputs": None, "bad_words": ()}  # which no step need carry


class Prefix(NamedTuple):
    """The beginning of prompts, with its KV."""

    tokens: list[int]
    kv: Mapping[bool, Any]  # as EngineCore.compute_kv gives it
    messages: list[Any] | None  # that it was made from, if it is a chat's
    state_at: int = 0  # the position of its recurrent state, which is also where its KV ends. 0 if it has none
    adapter: bytes = b""  # the digest of the LoRA adapter that it was computed with


class PrefixFiles(Protocol):
    def check_destination(self, path: FileName) -> None: ...
    def write(self, prefix: Prefix, path: FileName) -> None: ...
    def read(self, path: FileName) -> Prefix: ...


class Images(Protocol):
    @property
    def processor(self) -> ImageExpander: ...
    def of_files(self, tokens: Sequence[int], images: Sequence[PromptImage]) -> Sequence[ImageRun]: ...


class Engine:
    """Takes prompts as text, messages or token ids, fills in the checkpoint's defaults, and runs them on its core.

    Whatever needs torch or transformers is handed in as a function, which api/model.py provides.
    """

    def __init__(
        self,
        core: EngineCore,
        tokenizer: Callable[[], Any],
        generation_defaults: Callable[[], Mapping[str, Any]],
        new_seed: Callable[[], int],
        prefix_files: PrefixFiles,
        drafter: Drafter | None,
        host_sampler: Callable[[Json, Sequence[int], SamplingParams, Sequence["Mask"]], HostSampler | None],
        guidance: Callable[[], "Guidance"],
        images: Images | None = None,
    ) -> None:
        self.core, self._tokenizer, self._defaults, self._new_seed = core, tokenizer, generation_defaults, new_seed
        self.prefix_files, self._drafter, self._host_sampler = prefix_files, drafter, host_sampler
        self._guidance, self._images = guidance, images
        self.adapters: dict[str, LoadedAdapter] = {}  # by the names that requests give
        self._added: dict[int, Request] = {}  # until `step` has reported their end
        self._updated: dict[int, Request] = {}

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or None if it has none."""
        return self._tokenizer()

    @property
    def stats(self) -> Stats:
        return self.core.stats

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        add_special_tokens: bool = True,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        chat_template_kwargs: Json | None = None,
        adapter: str | Sequence[str | None] | None = None,
    ) -> list[RequestOutput]:
        """Run the prompts to their ends. Each is text, chat messages or token ids; `params` is one, or one each.

        `tools`, `tool_choice` and `chat_template_kwargs` are for chats, and are as in OpenAI's and vLLM's APIs.
        `adapter` is the name of a loaded adapter, or one each.

        A prompt that could never run is an error before any has started. One that fails later ends with the
        finish_reason "error", and a warning.
        """
        batch: Sequence[Any] = [prompts] if is_one_prompt(prompts) else prompts
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise InputError(f"There are {len(batch)} prompts and {len(each)} SamplingParams. Give one, or one each.")
        options = ChatOptions(tools or (), tool_choice, variables=chat_template_kwargs or {})
        requests = [self._create(*pair, add_special_tokens, options) for pair in zip(batch, each, strict=True)]
        for request, loaded in zip(requests, self.find_adapters(adapter, len(requests), "adapter"), strict=True):
            request.adapter = loaded
        with self.core.owning(requests):
            self.core.run(requests, raises=False)
        for index, request in enumerate(requests):
            if request.error:
                warnings.warn(f"Prompt {index} failed. {request.error}", stacklevel=2)
        return [request.output() for request in requests]

    def add_request(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        add_special_tokens: bool = True,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        chat_template_kwargs: Json | None = None,
        priority: int = 0,
        adapter: str | None = None,
    ) -> int:
        """Queue a request for `step`, and return its id. Of those that wait, the lowest `priority` goes first."""
        options = ChatOptions(tools or (), tool_choice, variables=chat_template_kwargs or {})
        request = self._create(prompt, params, add_special_tokens, options)
        request.priority, request.adapter = int(priority), self.find_adapter(adapter)
        request.on_change = self._mark_updated
        with self.core.lock:
            try:
                self.core.add([request])
                self._added[request.id] = request
            except BaseException:
                self.core.remove(request)
                raise
        return request.id

    def step(self) -> list[RequestOutput]:
        """Run one step. Returns an output, with all of its tokens so far, for each added request that changed."""
        with self.core.lock:
            self.core.step()
            with self.core.timeline.span("report"):
                outputs = [self._updated[request_id].output() for request_id in sorted(self._updated)]
            for output in outputs:
                if output.finish_reason:
                    self._added.pop(output.request_id, None)
            self._updated = {}
            return outputs

    def abort(self, request_id: int) -> None:
        """Drop a request and free its pages. One that has already ended is left alone."""
        with self.core.lock:
            if request_id in self._added:
                self.core.remove(self._added[request_id])
                self._updated.pop(request_id, None)
                del self._added[request_id]

    def has_unfinished(self) -> bool:
        return bool(self._added or self._updated)

    def find_adapter(self, name: str | None) -> LoadedAdapter | None:
        """The loaded adapter of this name. None and "__base__" stand for no adapter."""
        if name is None or name == BASE:
            return None
        if not isinstance(name, str) or (adapter := self.adapters.get(name)) is None:
            loaded = f"These are: {', '.join(self.adapters):.300}" if self.adapters else "Load it with load_adapter"
            raise InputError(f"No adapter named {name!r:.80} is loaded. {loaded}.")
        return adapter

    def find_adapters(self, names: Any, count: int, option: str) -> list[LoadedAdapter | None]:
        """An adapter for each of `count` prompts, from one name or from one each."""
        each = names if isinstance(names, list | tuple) else [names] * count
        if len(each) != count:
            raise InputError(f"There are {count} prompts, but {option} has {len(each)} names. Give one each.")
        return list(map(self.find_adapter, each))

    def save_prefix(
        self, prompt: Prompt, path: FileName, *, add_special_tokens: bool = True, adapter: str | None = None
    ) -> None:
        """Compute the KV of what prompts will begin with, and write it to a file for `load_prefix`."""
        self.prefix_files.check_destination(path)
        self.prefix_files.write(self.compute_prefix(prompt, add_special_tokens, adapter), path)

    def load_prefix(self, path: FileName) -> int:
        """Pin a saved prefix, so that prompts which begin with it skip it. Returns how many tokens they can skip."""
        return self.pin_prefix(self.prefix_files.read(path))

    def compute_prefix(self, prompt: Any, add_special_tokens: bool = True, adapter: str | None = None) -> Prefix:
        self._check_shares_prefixes()
        tokens = tokenize_prefix(prompt, self.tokenizer, add_special_tokens)
        state_at = (self.core.pinnable(len(tokens)) or len(tokens)) if self.core.limits.states else 0
        kv = self.core.compute_kv(tokens[: state_at or None], loaded := self.find_adapter(adapter))
        return Prefix(tokens, kv, list(prompt) if is_messages(prompt) else None, state_at, digest_of(loaded))

    def pin_prefix(self, prefix: Prefix) -> int:
        self._check_shares_prefixes()
        check_tokens(prefix.tokens, "The prefix", self.core.limits)
        if prefix.adapter and not self.core.limits.adapters:
            raise InputError("The prefix was saved with an adapter, but max_loras=0. Load the model with max_loras=1.")
        if prefix.state_at and (length := self.core.pinnable(len(prefix.tokens))) not in (0, prefix.state_at):
            by_digest = {digest_of(adapter): adapter for adapter in (None, *self.adapters.values())}
            if prefix.adapter not in by_digest:
                raise InputError("The prefix was saved with an adapter and another page size. Load that adapter first.")
            prefix = prefix._replace(kv=self.core.compute_kv(prefix.tokens[:length], by_digest[prefix.adapter]))
        return self.core.pin(prefix.tokens, prefix.kv, prefix.adapter)

    def _check_shares_prefixes(self) -> None:
        if self.core.limits.prompts_apart:
            raise IncompatibleConfigError(
                "capacity_factor makes a token's result depend on how its prompt was cut, which a saved prefix "
                "changes. Use capacity_factor=None."
            )

    def _mark_updated(self, request: Request) -> None:
        self._updated[request.id] = request

    def _create(
        self, prompt: Any, given: SamplingParams | None, add_special_tokens: bool, options: ChatOptions
    ) -> Request:
        if not isinstance(given, SamplingParams | None):
            raise InputError(f"params must be SamplingParams, not a {type(given).__name__}.")
        given = given or SamplingParams()
        return self.create_request(self.encode(prompt, given, add_special_tokens, options), given)

    def encode(
        self, prompt: Any, params: SamplingParams, add_special_tokens: bool = True, options: ChatOptions | None = None
    ) -> Encoded:
        answer = read_answer(params.response_format, params.structured_outputs)
        options = (options or ChatOptions())._replace(answer=answer)
        return tokenize(
            prompt,
            self.tokenizer,
            add_special_tokens,
            options,
            lambda: self._guidance().special,
            self._images.processor if self._images else None,
        )

    def create_request(self, prompt: Encoded, given: SamplingParams) -> Request:
        """Make a request with its EOS, seed, constraints and detokenizer."""
        (tokens, reply, grammar, images), defaults = prompt, self._defaults()
        tokenizer, limits = self.tokenizer, self.core.limits
        params = (under_grammar(given, grammar.field) if grammar else given).with_defaults(defaults, limits.max_topk)
        if tokenizer is None and (params.stop or params.bad_words or grammar):
            raise InputError("This model has no tokenizer, so it takes no stop strings, bad words or formats.")
        eos = [] if params.ignore_eos else token_list(defaults.get("eos_token_id"))
        if reply and not params.ignore_eos:
            eos += [token for token in reply.end_tokens if token < limits.vocabulary]
        eos = list(dict.fromkeys([*(self._guidance().eos if grammar else eos), *params.stop_token_ids]))
        seed = params.seed if params.seed is not None else self._new_seed() if params.temperature else 0
        runs = self._images.of_files(tokens, images) if self._images and images else ()
        request = self.core.create(
            tokens, params.model_copy(update=_HOST_ONLY), eos=eos, seed=seed, drafter=self._drafter, images=runs
        )
        masks: list[Mask] = (
            [self._guidance().bad_words(params.bad_words, tokenizer, len(tokens))] if params.bad_words else []
        )
        if grammar:
            masks.append(constraint := self._guidance().constraint(grammar, len(tokens), params.cache_salt))
            request.stops_at = constraint.is_complete
        if sampler := self._host_sampler(defaults, tokens, request.params, masks):
            request.sampler, request.want = sampler, Want.LAST_LOGITS
        request.detokenizer = Detokenizer(tokenizer, tokens, params, reply) if tokenizer is not None else None
        return request
