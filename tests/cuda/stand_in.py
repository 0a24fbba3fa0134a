"""CUDA graphs on the CPU."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimum_ext import ops
from optimum_ext.backends.cuda import fallback
from optimum_ext.backends.cuda.runner import CudaRunner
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


class TapeRunner(CudaRunner):
    """The cuda back end's runner, with the portable ops in place of its kernels."""

    def __init__(self, setup, recorder):
        self._recorder = recorder
        super().__init__(torch.device("cpu"), setup, {}, is_strict=False)

    def bind(self, graph, weights):
        forms = {
            ops.admit: fallback.admit_packed,
            ops.paged_attention: partial(fallback.row_by_row, ops.paged_attention),
            ops.causal_convolution: partial(fallback.recurrent_by_row, ops.causal_convolution, 1),
            ops.linear_attention: partial(fallback.recurrent_by_row, ops.linear_attention, 5),
        }
        recorder = self._recorder
        return lambda *inputs: substituting({} if recorder.is_recording else forms, graph.function, weights, *inputs)

    def make_recorder(self):
        return self._recorder.record

    def make_sampler(self):
        return lambda logits, *sampling: ops.sample_tokens(logits, *sampling, logits.shape[1])


class TapeRecorder:
    def __init__(self):
        self.recorded, self.replayed, self.is_recording, self._results = 0, 0, False, []

    def record(self, function):
        self.is_recording = True
        try:
            with Tape() as tape:
                results = function()
        finally:
            self.is_recording = False
        self.recorded += 1
        self._results += results.values()

        def replay():
            self.replayed += 1
            for result in self._results:  # graphs share their memory
                result.fill_(torch.nan)
            tape.play()
            return results

        return replay
