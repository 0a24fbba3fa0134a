"""The attributes and methods of a transformers model that scripts and other libraries rely on."""

from collections.abc import Iterator
from functools import partialmethod
from typing import Any

import torch
import transformers
from torch import Tensor
from typing_extensions import Self

from ..errors import UnsupportedSettingError
from ..plan.plan import Plan
from ..quantization.matrix import Quantized, dequantize
from ..runner.loading import LoadedModel
from .loading_keywords import torch_device


class TransformersModelMixin:
    """A model here is for inference only, and stays on the device and in the dtype that it was loaded with."""

    input_modalities: tuple[str, ...] = ("text",)
    output_modalities = ("text",)
    main_input_name = "input_ids"
    training = False

    plan: Plan
    device: torch.device

    def loaded_model(self) -> LoadedModel:
        raise NotImplementedError

    @property
    def name_or_path(self) -> str:
        """The folder or Hub id that the model was loaded from."""
        return self.plan.source.label

    @property
    def dtype(self) -> torch.dtype:
        return self.plan.config.torch_dtype

    def can_generate(self) -> bool:
        return False

    def compute_transition_scores(
        self,
        sequences: Tensor,
        scores: tuple[Tensor, ...],
        beam_indices: Tensor | None = None,
        normalize_logits: bool = False,
    ) -> Tensor:
        """The score of each generated token, from what `generate` returns with `output_scores` or `output_logits`."""
        compute: Any = transformers.GenerationMixin.compute_transition_scores
        return compute(self, sequences, scores, beam_indices, normalize_logits)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """A tied embedding and head count once. No parameter is trainable."""
        embeddings = {part for weight in self.plan.decoder.embedding.declared for part in weight.parts}
        excluded = sum(torch.Size(part.shape).numel() for part in embeddings) if exclude_embeddings else 0
        return 0 if only_trainable else self.plan.parameters - excluded

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """The weights' size in bytes, without the KV pool."""
        return self.plan.weight_bytes

    def parameters(self) -> Iterator[Tensor]:
        """A copy of each weight, made as it is asked for. Changing a copy doesn't change the model."""
        loaded = self.loaded_model()
        for part in self.plan.decoder.stored():
            if not part.optional:
                weight = loaded.read(part)
                tensor = dequantize(weight).to(self.dtype) if isinstance(weight, Quantized) else weight
                yield tensor.to(self.device, copy=True)

    def eval(self) -> Self:
        return self

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UnsupportedSettingError("This model can't be trained. Train it with transformers, and then load it.")
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)

    def tie_weights(self) -> None:
        """Loading has already tied the weights that the checkpoint ties."""

    def to(
        self,
        device: str | int | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """Accept the device and the dtype that the model already has, and refuse any other."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if device is not None:
            wanted = torch_device(device)
            if wanted.type != self.device.type or wanted.index not in (None, self.device.index or 0):
                raise UnsupportedSettingError(
                    f"This model is on the {self.device.type} and can't be moved to {wanted}. "
                    "Load it again with another target."
                )
        if dtype not in (None, self.dtype):
            raise UnsupportedSettingError(
                f"This model is in {self.dtype} and can't be converted to {dtype}. "
                f"Load it again with torch_dtype={dtype}."
            )
        return self

    def cuda(self, device: int | torch.device | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    cpu = partialmethod(to, "cpu")
    half = partialmethod(to, torch.float16)
    bfloat16 = partialmethod(to, torch.bfloat16)
    float = partialmethod(to, torch.float32)
