"""Mean KL divergence of an engine's predictions from those of float32 transformers."""

from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.method import PIECE_TOKENS, PIECES, SCORED_TOKENS, Rows
from benchmarks.models import Model
from benchmarks.peers import Peers, built


class Quality(NamedTuple):
    kl: float  # the mean, in nats a token
    perplexity: float


class Reference:
    def __init__(self, model: Model, cache: Path) -> None:
        checkpoint, file = Peers(cache).checkpoint(model), cache / model.name / "reference" / "log_probs.pt"
        text = "\n".join(topics[name] for name in sorted(topics))
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        ids = tokenizer(text, add_special_tokens=False, truncation=True, max_length=PIECES * PIECE_TOKENS).input_ids
        pieces = torch.tensor(ids).view(PIECES, PIECE_TOKENS)
        self.pieces: Rows = pieces.tolist()

        @torch.inference_mode()
        def compute() -> None:
            exact = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
            logits = exact(pieces[:, :-1], logits_to_keep=SCORED_TOKENS, use_cache=False).logits
            torch.save(logits.log_softmax(-1), file)

        built(file.parent, (checkpoint.name, version("transformers"), self.pieces, SCORED_TOKENS), compute)
        self.log_probs = torch.load(file)

    def score(self, logits_file: Path) -> Quality:
        """The file holds raw float32, `[pieces, scored tokens, vocab]`."""
        logits = torch.from_file(str(logits_file), size=self.log_probs.numel(), dtype=torch.float32)
        return self.quality_of(logits.view_as(self.log_probs).log_softmax(-1))

    def quality_of(self, log_probs: torch.Tensor) -> Quality:
        kl = (self.log_probs.exp() * (self.log_probs - log_probs)).sum(-1).mean()
        following = torch.tensor(self.pieces)[:, -SCORED_TOKENS:, None]
        return Quality(float(kl), float(log_probs.gather(2, following).mean().neg().exp()))
