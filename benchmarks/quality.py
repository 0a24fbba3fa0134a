"""Mean KL divergence of an engine's predictions from those of float32 transformers."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.method import PIECE_TOKENS, PIECES, SCORED_TOKENS, Rows


class Reference:
    def __init__(self, checkpoint: Path) -> None:
        text = "\n".join(topics[name] for name in sorted(topics))
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        ids = tokenizer(text, add_special_tokens=False, truncation=True, max_length=PIECES * PIECE_TOKENS).input_ids
        pieces = torch.tensor(ids).view(PIECES, PIECE_TOKENS)
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        with torch.inference_mode():
            logits = model(pieces[:, :-1], logits_to_keep=SCORED_TOKENS, use_cache=False).logits
        self.pieces: Rows = pieces.tolist()
        self.log_probs = logits.log_softmax(-1)

    def divergence(self, logits_file: Path) -> float:
        """In nats a token. The file holds raw float32, `[pieces, scored tokens, vocab]`."""
        logits = torch.from_file(str(logits_file), size=self.log_probs.numel(), dtype=torch.float32)
        gaps = self.log_probs - logits.view_as(self.log_probs).log_softmax(-1)
        return float((self.log_probs.exp() * gaps).sum(-1).mean())
