"""A checkpoint whose config.json ties the head to the embedding, but whose weights don't, as merges often leave."""

import torch

from ..artifact.source import Source
from ..errors import CheckpointError
from ..modeling.decoder import Decoder
from ..modeling.layout import best_layout

UNTIED = {"tie_word_embeddings": False}


def has_distinct_head(source: Source, decoder: Decoder, fetches: bool) -> bool:
    """Whether the model must be untied to use both tensors, as transformers 5 does.

    Only if `fetches` are weights downloaded to find out. A tie that `config_overrides` asks for is never undone.
    """
    table = decoder.tied
    if table is None or source.manifest or UNTIED.keys() & (source.options.config_overrides or {}).keys():
        return False
    if not fetches and not source.is_local:
        return False
    try:
        if not source.may_hold("lm_head.weight"):
            return False
        files = source.open_tensors()
    except CheckpointError:  # a plan needs no weights, and whoever reads them reports this
        return False
    names = best_layout(decoder.layouts, decoder.stored(), files.headers)[table].names
    return all(name in files.headers for name in names) and not torch.equal(*(files.read(name) for name in names))
