"""A tiny checkpoint of each family that takes images, with its tokenizer and transformers' own processor."""

import base64
import copy
from io import BytesIO
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.checkpoints import SIZES, VOCABULARY, byte_tokenizer, randomize
from tests.multimodal import WRAPPERS

FAMILIES = ("idefics3", "gemma3", "gemma4", "qwen3_vl", "qwen3_5")

_MARKS = ["<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<end_of_utterance>", "<|video|>"]
IMAGE, BEGIN, END = range(VOCABULARY, VOCABULARY + 3)
_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'PLACEHOLDER' if p.type == 'image' else p.text }}{% endfor %}{% endif %}\n"
    "{% endfor %}[assistant]"
)
_QWEN = {
    "ids": {"vision_start_token_id": BEGIN, "vision_end_token_id": END, "video_token_id": VOCABULARY + 5},
    "tower": {"patch_size": 4, "num_position_embeddings": 16},
    "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2000}}),
    "processor": ("Qwen3VL", {"video_processor": None}),
    "placeholder": "<boi><image><eoi>",
}
_SECTIONS = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 2, 1]}
_OPTIONS = {
    "idefics3": {
        "tower": {"patch_size": 4, "image_size": 16},
        "images": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "processor": ("Idefics3", {"image_seq_len": 4}),
    },
    "gemma3": {
        "ids": {"image_token_index": IMAGE, "boi_token_index": BEGIN, "eoi_token_index": END}
        | {"mm_tokens_per_image": 16},
        "tower": {"patch_size": 7},
        "images": ("Gemma3", {"size": {"height": 28, "width": 28}}),
        "processor": ("Gemma3", {"image_seq_length": 16}),
        "placeholder": "<boi>",
    },
    "gemma4": {
        "ids": {"boi_token_id": BEGIN, "eoi_token_id": END},
        "text": {"use_bidirectional_attention": "vision", "pad_token_id": 2, "vocab_size_per_layer_input": 272},
        "tower": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 2, "head_dim": 8}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 128},
        "images": ("Gemma4", {"patch_size": 2, "max_soft_tokens": 70}),
        "processor": ("Gemma4", {"video_processor": None, "feature_extractor": None}),
    },
    "qwen3_vl": _QWEN | {
        "text": {"num_hidden_layers": 4, "rope_scaling": _SECTIONS},
        "tower": _QWEN["tower"] | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN | {"text": {"head_dim": 20, "rope_parameters": _SECTIONS | {"partial_rotary_factor": 0.5}}},
}  # fmt: skip
_OPTIONS |= {f"{family}_moe": _OPTIONS[family] for family in ("qwen3_vl", "qwen3_5")}


def build_with_vision(folder, model_type):
    """Returns transformers' model and processor. The latter has no part for video, which would need torchvision."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type} to compare with")
    (text, tower), options = copy.deepcopy((WRAPPERS[model_type], _OPTIONS[model_type]))
    text, tower = SIZES | text | {"vocab_size": 272} | options.get("text", {}), (tower or {}) | options["tower"]
    ids = {"image_token_id": IMAGE} | options.get("ids", {})
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=tower, pad_token_id=None, **ids)
    randomize(model := AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(folder)

    (inner := byte_tokenizer().backend_tokenizer).add_special_tokens(_MARKS)
    template = _TEMPLATE.replace("PLACEHOLDER", options.get("placeholder", "<image>"))
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    named |= {"video_token": "<|video|>", "vision_start_token": "<boi>", "vision_end_token": "<eoi>"}
    named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<end_of_utterance>")
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": named}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **specials)
    (images, settings), (name, others) = options["images"], options["processor"]
    class_name = f"{images}ImageProcessor"
    image_processor = (getattr(transformers, f"{class_name}Pil", None) or getattr(transformers, class_name))(**settings)
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor = getattr(transformers, f"{name}Processor")(
            image_processor=image_processor, tokenizer=tokenizer, chat_template=template, **others
        )
    for part in (tokenizer, image_processor) if "video_processor" in others else (processor,):
        part.save_pretrained(folder)
    return model.requires_grad_(False), processor


def picture(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def as_file(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_of(*parts):
    """One user's message of texts and images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return [{"role": "user", "content": content}]


def processed(processor, *chats):
    texts = [processor.tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    images = [[part["image"] for part in chat[0]["content"] if "image" in part] for chat in chats]
    options = {"padding": True, "padding_side": "left", "add_special_tokens": False, "return_tensors": "pt"}
    return processor(text=texts, images=images if any(images) else None, **options)


def greedy(reference, processor, chat, count=5):
    """transformers' tokens and each step's logits."""
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 2, "return_dict_in_generate": True}
    output = reference.generate(**processed(processor, chat), max_new_tokens=count, output_logits=True, **options)
    return output.sequences[0, -count:].tolist(), torch.cat(output.logits)
