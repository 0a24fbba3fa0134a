"""What a prefill node gives a decode node: a saved prefix of the whole prompt, its first token and its last logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..api.model import NeuronModelForCausalLM
from ..engine.engine import Prefix
from ..engine.request import Request
from ..errors import InputError
from ..ops.graph import Operand
from ..runner.cache import in_whole_pages

_HEADER_BYTES = 1 << 22  # at most


class Handoff(NamedTuple):
    kv: dict[bool, list[Tensor]]  # as Request.received
    logits: Tensor  # [1, vocabulary]


def hand_off(model: NeuronModelForCausalLM, request: Request, first_token: int) -> bytes:
    """Serialize a request that holds its prompt's pages and logits, for a decode node."""
    kv = model.engine.core.read_kv(request)
    others = {"first_token": torch.tensor([first_token], dtype=torch.int32), "logits": request.logits[0].clone()}
    return model.prefix_files.encode(Prefix(request.tokens, {request.is_long: kv}, None), others)


def take_over(model: NeuronModelForCausalLM, tokens: list[int], data: bytes) -> Handoff:
    """Read what `hand_off` wrote. Raises unless it is complete, for these tokens, and from the same model."""
    prefix, tensors = model.prefix_files.decode(data, "Its answer")
    limits, logits = model.engine.core.limits, tensors.get("logits")
    wanted = [(layer.sizes, layer.dtype) for layer in _layers(model, len(tokens))]
    is_right = [[(layer.shape, layer.dtype) for layer in layers] for layers in prefix.kv.values()] == [wanted]
    if prefix.tokens != tokens or not is_right or logits is None or logits.shape != (limits.vocabulary,):
        raise InputError("Its answer doesn't hold this prompt's KV and logits.")
    if logits.isnan().any():
        raise InputError("Its logits are NaN.")
    kv = {
        is_long: [in_whole_pages(layer, limits.page_size) for layer in layers] for is_long, layers in prefix.kv.items()
    }
    return Handoff(kv, logits.float()[None])


def most_bytes(model: NeuronModelForCausalLM, length: int) -> int:
    """An upper bound on the size of the hand-off for a prompt of this length."""
    kv = sum(layer.nbytes for layer in _layers(model, length))
    return kv + 4 * (length + model.engine.core.limits.vocabulary) + _HEADER_BYTES


def _layers(model: NeuronModelForCausalLM, length: int) -> list[Operand]:
    """The shape and dtype of each layer's KV, for `length` tokens."""
    return [module.layer.cache(model.dtype).saved(length) for module in model.plan.decoder.blocks]
