"""Times one engine in a process of its own. Run it with an engine, a precision, a model's folder and a work folder."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

Encode = Callable[[list[str]], Any]
BATCH_SIZES = (1, 4, 32)  # a peer's best counts


def ours(model: str, precision: str, _: Path) -> list[Encode]:
    from optimum_ext import NeuronSentenceTransformers

    settings: Any = {"quantization": "int8"} if precision == "int8" else {"torch_dtype": precision}
    return [NeuronSentenceTransformers.from_pretrained(model, target="cpu", require_compiled=True, **settings).encode]


def sentence_transformers(model: str, precision: str, _: Path) -> list[Encode]:
    from sentence_transformers import SentenceTransformer

    loaded = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": getattr(torch, precision)})
    return [partial(loaded.encode, batch_size=size) for size in BATCH_SIZES]


def onnx_runtime(model: str, precision: str, folder: Path) -> list[Encode]:
    """As sentence-transformers drives it: texts sorted by length, mean pooling, and normalisation."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    tokenizer, options = AutoTokenizer.from_pretrained(model), onnxruntime.SessionOptions()
    longest = json.loads(Path(hf_hub_download(model, "sentence_bert_config.json")).read_bytes())["max_seq_length"]
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_exported(model, precision, folder), options)

    def encode(texts: list[str], size: int) -> Any:
        order, pooled = np.argsort([-len(text) for text in texts]), []
        for first in range(0, len(texts), size):
            some = [texts[index] for index in order[first : first + size]]
            batch = tokenizer(some, padding=True, truncation=True, max_length=longest)
            inputs = {name: np.array(batch[name]) for name in ("input_ids", "attention_mask")}
            pooled.append((inputs["attention_mask"][:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0])
        whole = np.concatenate(pooled)[np.argsort(order)]
        return whole / np.linalg.norm(whole, axis=1, keepdims=True)

    return [partial(encode, size=size) for size in BATCH_SIZES]


def _exported(model: str, precision: str, folder: Path) -> Path:
    """The model with ONNX Runtime's fusions for BERT, and in int8 with its dynamic quantization."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel

    if (path := folder / f"{precision}.onnx").exists():
        return path
    if precision == "int8":
        options = {"DefaultTensorType": 1}  # float32, for the fused nodes
        quantize_dynamic(_exported(model, "float32", folder), path, per_channel=True, extra_options=options)
        return path
    module = AutoModel.from_pretrained(model, attn_implementation="eager", add_pooling_layer=False)
    inputs = {"input_ids": torch.full((2, 9), 5), "attention_mask": torch.ones(2, 9, dtype=torch.long).tril(7)}
    axes = {name: {0: "rows", 1: "tokens"} for name in inputs}
    torch.onnx.export(module, (), path, kwargs=inputs, input_names=list(inputs), dynamic_axes=axes, dynamo=False)
    sizes = module.config.num_attention_heads, module.config.hidden_size
    optimize_model(str(path), "bert", *sizes, opt_level=1).save_model_to_file(str(path))
    return path


def main(engine: str, precision: str, model: str, folder: Path) -> None:
    texts, seconds = json.loads((folder / "texts.json").read_text(encoding="utf-8")), []
    for encode in ENGINES[engine](model, precision, folder):
        encode(texts[:32])
        start = time.perf_counter()
        embeddings = encode(texts)
        seconds.append(time.perf_counter() - start)
    np.save(folder / "embeddings.npy", embeddings)
    print(min(seconds))


ENGINES = {"optimum-ext": ours, "sentence-transformers": sentence_transformers, "ONNX Runtime": onnx_runtime}

if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
