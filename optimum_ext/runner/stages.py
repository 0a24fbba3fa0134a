"""Watching a pass's hidden states, as a check does."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ..engine.executor import Row

Spans = Sequence[tuple[Row, range]]  # rows, with where their last tokens lie in a layer's output
# Sees each layer's output, [tokens, hidden], and may change it in place. The embedding is layer 0.
# The last block gives only the tokens whose logits are wanted.
HiddenStateHook = Callable[[int, Tensor, Spans], None]
