"""Whether a result in a batch job's output is the one that this run would give for its row."""

import json
from typing import TYPE_CHECKING, Any

from xxhash import xxh32_hexdigest

from ..artifact.local_paths import without_local_paths
from ..checkpoint.names import MODEL_CONFIG_NAME, TOKENIZER_CONFIG_NAME, is_tokenizer_file
from ..configs.overrides import DTYPE_KEYS
from ..engine.admission import check_params
from ..engine.sampling_params import SamplingParams
from ..engine.text import is_messages
from ..runner.assets import set_values

if TYPE_CHECKING:
    from ..api.model import NeuronModelForCausalLM

# A fingerprint is a digest for each of these, so that a refusal can name what has changed.
_PARTS = (
    "other weights, or another torch_dtype, quantization or KV scales",
    "another kv_cache_dtype, rpl_reduce_dtype or capacity_factor, or under that another chunk of the prompt",
    "another config.json or config_overrides",
    "another tokenizer",
    "another prompt, chat template, --chat or --add_special_tokens",
    "other sampling parameters or another generation config",
)
_WITHOUT_EFFECT = {"transformers_version", "use_cache", "cache_salt", *DTYPE_KEYS}
_ONLY_FOR_SAMPLING = {"top_k", "top_p", "min_p", "seed"}


class Fingerprints:
    """Settings that change at most the rounding, such as the batch size, the target and the ranks, don't count.

    Nor do the lengths as such. They change only the answers that reach them, which `difference` tells by their counts.
    """

    def __init__(self, model: "NeuronModelForCausalLM", add_special_tokens: bool) -> None:
        self._core, self._config, self._add_special_tokens = model.engine.core, model.neuron_config, add_special_tokens
        self._generation = set_values(model.generation_config)
        self._weights = _digest(model.loaded_model().weights.digest, str(model.dtype))
        self._model_config = _digest(_meaningful(model.plan.source.json(MODEL_CONFIG_NAME)))
        self._tokenizer = _digest(_tokenizer_files(model))
        self._template = _digest(getattr(model.tokenizer, "chat_template", None))

    def of(self, prompt: Any, params: SamplingParams, prompt_tokens: int) -> str:
        config = self._config
        capacity = config.capacity_factor and (config.capacity_factor, min(config.chunk_size, prompt_tokens))
        reduction = str(config.rpl_reduce_dtype) if config.world_size > 1 else str(config.torch_dtype)
        framing = self._template if is_messages(prompt) else isinstance(prompt, str) and self._add_special_tokens
        arithmetic = _digest(config.kv_cache_dtype, reduction, capacity)
        request = _digest(prompt, framing), _digest(self._sampling(params))
        return "-".join((self._weights, arithmetic, self._model_config, self._tokenizer, *request))

    def difference(self, prompt: Any, params: SamplingParams, result: dict[str, Any]) -> str | None:
        """Why this run would not give the result, as the end of a sentence about its row. None if it would.

        Raises InputError if this run would refuse the row.
        """
        theirs = result["fingerprint"].split("-")
        ours = self.of(prompt, params, result["prompt_tokens"]).split("-")
        if len(theirs) != len(ours):
            return "was made by another version of optimum-ext"
        for what, before, now in zip(_PARTS, theirs, ours, strict=True):
            if before != now:
                return f"was made with {what}"
        return self._length_difference(params, result)

    def _length_difference(self, params: SamplingParams, result: dict[str, Any]) -> str | None:
        length = result["prompt_tokens"] + len(result["token_ids"])
        request = self._core.create([0] * result["prompt_tokens"], params)
        self._core.fit([request])
        if length > request.max_length or (length < request.max_length and result["finish_reason"] == "length"):
            return (
                f"ended at {length} tokens in all, but this run's limit for it is {request.max_length}. The job goes "
                "on under the sequence_length, pa_num_blocks and role that it began with"
            )
        return None

    def _sampling(self, params: SamplingParams) -> list[dict[str, Any]]:
        """The parameters in force, wherever each came from, and the rest of the generation config."""
        limits = self._core.limits
        params = check_params(params.with_defaults(self._generation, limits.max_topk), limits)
        unused = _ONLY_FOR_SAMPLING if params.temperature == 0 else set()
        rest = {name: value for name, value in self._generation.items() if name not in SamplingParams.model_fields}
        return [params.model_dump(exclude=_WITHOUT_EFFECT | unused, exclude_defaults=True), _meaningful(rest)]


def _tokenizer_files(model: "NeuronModelForCausalLM") -> dict[str, Any]:
    """Without the chat template, which only the rows with messages depend on."""
    source, files = model.plan.source, dict[str, Any]()
    for name, data in source.small_files.items():
        if name == TOKENIZER_CONFIG_NAME:
            files[name] = _meaningful(source.json(name)) | {"chat_template": None}
        elif is_tokenizer_file(name) and "chat_template" not in name:
            files[name] = xxh32_hexdigest(data)
    return files


def _meaningful(values: dict[str, Any]) -> dict[str, Any]:
    """Less what differs between two copies of one model."""
    return without_local_paths({name: value for name, value in values.items() if name not in _WITHOUT_EFFECT})


def _digest(*values: Any) -> str:
    return xxh32_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
