"""Running a model's programs on an outside compiler, under the real engine."""

import torch
from torch.utils._pytree import tree_leaves

from optimum_ext import SamplingParams
from optimum_ext.backends.neuron.backend import NeuronBackend
from optimum_ext.backends.neuron.steps import StagePrograms
from optimum_ext.engine.executor import Want
from optimum_ext.plan.resolve import make_plan
from optimum_ext.plan.tensors import CheckedTensors
from optimum_ext.runner.loading import LoadedModel
from tests.checkpoints import TOLERANCE, prompt, reference_steps

SHAPES = {"target": "trn2", "batch_size": 2, "sequence_length": 48, "prefill_chunk_size": 16, "pa_block_size": 8}
BLOCKWISE = {"sequence_length": 1024, "prefill_chunk_size": 1024, "enable_bucketing": False}  # for experts
SPLITS = dict.fromkeys(("vocab_parallel", "sequence_parallel_enabled", "flash_decoding_enabled"), True)


def splits_for(family):
    """Gemma 4's layers differ in their KV heads, so it is refused flash decoding."""
    return SPLITS | {"flash_decoding_enabled": family != "gemma4_text"}


def steps_of(plan):
    return StagePrograms.of(plan, None)


def load_with(new_session, folder, **settings):
    """A model whose programs run in `new_session(steps, weights)`, and not on a device."""
    plan = make_plan(folder, SHAPES | settings)

    class Outside(NeuronBackend):
        can_run = True

        def load(self, plan, weights, links):
            return new_session(self.steps, self.steps.arranged(tree_leaves(weights)))

    backend = Outside(plan)
    backend.compile(plan, defer_compile=True)
    return LoadedModel.place(plan, backend, CheckedTensors(plan))


def assert_generates_as_transformers(loaded, reference, count=8):
    """Two prompts at once, one of them in chunks, with each step's logits and the token that was drawn from them."""
    core, prompts = loaded.new_core(), [prompt(5), prompt(21)]
    params = SamplingParams(temperature=0)
    requests = [core.create(ids[0].tolist(), params, want=Want.TOKEN_AND_LOGITS) for ids in prompts]
    seen = [[], []]
    for request in requests:
        request.pause_at = len(request.tokens) + 1
    core.add(requests)
    for _ in range(count):
        core.run(requests)
        for collected, request in zip(seen, requests, strict=True):
            collected.append(request.logits[-1])
            core.resume(request, len(request.tokens), [], 1)
    for ids, request, collected in zip(prompts, requests, seen, strict=True):
        tokens, logits = reference_steps(reference, ids, count)
        assert request.tokens[ids.shape[1] :] == tokens
        torch.testing.assert_close(torch.stack(collected), logits, atol=TOLERANCE, rtol=0)
