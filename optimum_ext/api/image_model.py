"""`NeuronModelForImageTextToText`."""

from typing import Any

from ..configs.tasks import IMAGE_TEXT_TO_TEXT
from ..engine.core import EngineCore
from ..runner.loading import LoadedModel
from .model import NeuronModelForCausalLM


class NeuronModelForImageTextToText(NeuronModelForCausalLM):
    """A language model with its vision tower. `generate` and `forward` take all that its processor gives, and the
    messages of `engine` take image parts.
    """

    tasks = (IMAGE_TEXT_TO_TEXT,)
    input_modalities = ("image", "text")

    @property
    def processor(self) -> Any:
        """The checkpoint's processor. transformers needs torchvision for that of a family that also takes video."""
        return self.assets.processor

    def _on_loaded(self, core: EngineCore, loaded: LoadedModel) -> None:
        super()._on_loaded(core, loaded)
        if loaded.tower and self._must_run:
            _ = loaded.tower.model  # now, so that a fault in it shows at once
