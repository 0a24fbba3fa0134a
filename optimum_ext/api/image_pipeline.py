"""transformers' image-text-to-text pipeline, around our model."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import BatchFeature, ImageTextToTextPipeline
from transformers.image_utils import load_image

from ..chat.conversation import ChatOptions
from ..chat.images import decode_image
from ..engine.sampling_params import SamplingParams
from ..errors import UnsupportedSettingError


class ImagePipeline(ImageTextToTextPipeline):
    """Encodes a chat as the engine does, so that control tokens in its messages stay text."""

    def check_model_type(self, supported_models: Any) -> None:
        """The base class logs an error for any model class from outside transformers."""

    def preprocess(  # type: ignore[override]
        self, inputs: Any = None, timeout: Any = None, continue_final_message: Any = None, **options: Any
    ) -> Any:
        if not hasattr(inputs, "messages"):
            return super().preprocess(inputs, timeout, continue_final_message, **options)
        if options.pop("processor_kwargs", None):
            raise UnsupportedSettingError(
                "processor_kwargs isn't supported for a chat. Call the processor and generate."
            )
        continues = (
            inputs.messages[-1]["role"] == "assistant" if continue_final_message is None else continue_final_message
        )
        chat = ChatOptions(
            options.pop("tools", None) or (),
            variables=options,
            add_generation_prompt=not continues,
            continue_final_message=continues,
        )
        model: Any = self.model
        encoded = model.engine.encode(
            [_with_fetched(each, timeout) for each in inputs.messages], SamplingParams(), options=chat
        )
        images = [decode_image(image.data) for image in encoded.images]
        pixels = model.assets.image_processor(images=images, return_tensors="pt") if images else {}
        ids = torch.tensor([encoded.tokens], device="cpu")
        features = BatchFeature({"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels})
        features.pop("num_crops", None)
        features["text"] = inputs
        return features


def _with_fetched(message: Mapping[str, Any], timeout: float | None) -> Mapping[str, Any]:
    """A pipeline's caller may give an image's address, which transformers fetches."""

    def fetched(part: Any) -> Any:
        sources = (
            (part.get(key) for key in ("url", "image"))
            if isinstance(part, Mapping) and part.get("type") == "image"
            else ()
        )
        url = next(
            (each for each in sources if isinstance(each, str) and each.startswith(("http://", "https://"))), None
        )
        return {"type": "image", "image": load_image(url, timeout)} if url else part

    content = message.get("content")
    return {**message, "content": list(map(fetched, content))} if isinstance(content, list) else message
