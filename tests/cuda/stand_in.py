"""CUDA graphs on the CPU."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimum_ext import ops
from optimum_ext.backends.cuda import packed
from optimum_ext.backends.eager import EagerBackend
from optimum_ext.ops.library import substituting


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it keeps each op with the very memory and numbers that it had, and no Python around them."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError(f"{op} waits for the device")
        self.steps.append((partial(op, *arguments, **options or {}), result := op(*arguments, **options or {})))
        return result

    def play(self):
        for step, result in self.steps:
            for home, value in zip(tree_leaves(result), tree_leaves(step()), strict=True):
                if torch.is_tensor(home) and home.data_ptr() != value.data_ptr():
                    home.copy_(value)


class TapeBackend(EagerBackend):
    """The portable ops, on packed rows as the cuda back end has them."""

    static_shapes = False

    def __init__(self):
        super().__init__("cpu")
        self.recorded, self.replayed, self._is_recording, self._results = 0, 0, False, []

    def bind(self, graph, weights):
        forms = {ops.admit: packed.admit, ops.paged_attention: partial(packed.row_by_row, ops.paged_attention)}
        return lambda *inputs: substituting({} if self._is_recording else forms, graph.function, weights, *inputs)

    def new_recorder(self):
        return self.record

    def record(self, function):
        self._is_recording = True
        try:
            with Tape() as tape:
                results = function()
        finally:
            self._is_recording = False
        self.recorded += 1
        self._results += [own for own in results if own is not None]

        def replay():
            self.replayed += 1
            for own in self._results:  # graphs share their memory
                own.fill_(torch.nan)
            tape.play()
            return results

        return replay

    def sampler(self, vocabulary, most):
        return lambda logits, *draws: ops.sample_tokens(logits, *draws, vocabulary)
