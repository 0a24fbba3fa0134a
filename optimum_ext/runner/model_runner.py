"""`ModelRunner`: the engine's executor for the whole model, or for one rank's part of it, in this process."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..backends.backend import Backend, RankLinks
from ..backends.memory import to_device
from ..backends.runner import SAMPLING_INPUTS, Batch, Microbatch, Results, RunnerSetup
from ..backends.stage import PassKind, group_name
from ..configs.shapes import USUAL_LENGTH
from ..engine.executor import MOST_SAVES, Limits, Row, Timeline, Want
from ..modeling.layers.drafting import DraftInput
from ..ops.sampling import FEW_BIASES
from ..plan.memory import is_shortened
from ..plan.plan import Plan
from .adapters import Factors, slot_contents
from .batches import RowLayout, add_features, add_images, lay_out_rows, padded
from .cache import Cache, SavedCache
from .results import LaunchedStep
from .sampling import penalised_counts, sampling_arrays
from .weights import PlacedWeights

Spans = Sequence[tuple[Row, range]]  # rows, with where their last tokens lie in a layer's output
# Sees each layer's output, [tokens, hidden], and may change it in place. The embedding is layer 0.
# The last block gives only the tokens whose logits are wanted.
HiddenStateHook = Callable[[int, Tensor, Spans], None]


def limits_of(plan: Plan) -> Limits:
    config = plan.config
    return Limits(
        batch_size=config.batch_size,
        max_batch_size=config.max_batch_size,
        continuous_batching=config.continuous_batching,
        sequence_length=config.sequence_length,
        max_context_length=config.max_context_length,
        chunk=config.chunk_size,
        budget=config.chunk_size * config.ctx_batch_size,
        pages=config.num_pages,
        reserved_pages=_reserved_pages(plan),
        page_size=config.pa_block_size,
        vocabulary=plan.vocabulary,
        windows=plan.windows,
        reserves_all_groups=plan.reserves_all_groups,
        states=plan.states,
        reserved_states=plan.states,
        most_saves=max(MOST_SAVES, 1 + config.speculation_length),
        model_limit=plan.decoder.longest_sequence,
        is_bound_by_memory=is_shortened(plan),
        prefix_caching=config.is_prefix_caching,
        max_topk=config.max_topk if config.on_device_sampling else None,
        most_biases=FEW_BIASES if plan.backend_class.fixed_shapes else math.inf,
        overlap=config.async_mode and config.pp_degree == 1,
        stages=config.pp_degree,
        reencode_beyond=plan.decoder.long_beyond,
        prompts_apart=config.capacity_factor is not None,
        prefill_only=config.role == "prefill",
        generates=config.generates,
        adapters=config.max_loras,
        whole_images=bool(plan.decoder.vision and plan.decoder.vision.looks_ahead),
    )


def _reserved_pages(plan: Plan) -> int:
    """The whole pool if the user has sized it. Under a chosen length, only what requests of a usual length need."""
    config = plan.config
    if plan.backend_class.fixed_shapes or config.pa_num_blocks or not config.is_length_automatic:
        return config.num_pages
    return config.max_batch_size * min(config.pages_per_sequence, -(-USUAL_LENGTH // config.pa_block_size))


class ModelRunner:
    """Turns a step's rows into passes, and has the back end's GraphRunner run them. It never waits for the device."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        weights: PlacedWeights,
        limits: Limits,
        timeline: Timeline,
        hook: HiddenStateHook | None = None,
        links: RankLinks | None = None,
    ) -> None:
        self._plan, self._backend, self._limits, self._timeline, self._links = plan, backend, limits, timeline, links
        self._host_embedding = weights.host_embedding
        factor, has_experts = plan.config.capacity_factor, any(index in plan.decoder.routers for index in plan.layers)
        self._capacity = plan.decoder.expert_capacity(factor) if factor and has_experts else None
        self._relays_drops = bool(factor) and not has_experts  # the other pipeline stages expect a count from this one
        self._assignments_per_token = plan.decoder.assignments_per_token
        self._splits_prompts = plan.config.sequence_parallel_enabled and plan.place.width > 1
        self._gives_results = plan.place.is_last and plan.place.index == 0
        self._earlier_taps = sum(tap < plan.layers[0] for tap in plan.decoder.taps) * plan.decoder.head.layer.hidden
        self._watcher = hook and _LayerWatcher(hook, len(plan.decoder.blocks))

        stage = plan.stage_graphs(is_watched=hook is not None)
        # A stage's other ranks would only compute the same logits again, unless they hold a shard of the head or
        # need the tokens before the host has read them. With fixed shapes the head is compiled in.
        if not (plan.place.index == 0 or plan.config.vocab_parallel or limits.overlap or backend.fixed_shapes):
            stage = stage.without_head()
        groups = {group_name(size): group for size, group in links.groups.items()} if links else {}
        stays_on_device = not groups or bool(links and links.has_nccl)
        on_progress = links.tick if links else None
        setup = RunnerSetup(
            stage, plan.config, limits, weights.loaded, groups, stays_on_device, on_progress, self._watcher
        )
        self.graph_runner = backend.make_runner(setup)
        self._receives = plan.embeds_on_host or not (plan.place.is_first or self.graph_runner.passes_hidden)
        self.cache = Cache(plan, limits, self.graph_runner)

    def launch(self, rows: Sequence[Row], after: LaunchedStep | None) -> LaunchedStep:
        """Start a step. `after` is the step before it, which holds any tokens that the host has yet to read."""
        self.cache.make_room(rows)
        sizes, turn = (len(rows), self._limits.vocabulary, self._assignments_per_token), 1 - after.turn if after else 0
        step = LaunchedStep(*sizes, self._backend.host_sampler, self._timeline, turn)
        for microbatch in self.graph_runner.divide(rows):
            with self._timeline.span("inputs"):
                kind, layout = self._kind(microbatch), lay_out_rows(microbatch.rows, microbatch.shape, self._limits)
                batch = self._batch(microbatch, kind, layout, after)._replace(turn=turn)
            timer = self._timeline.span("model", rows=len(microbatch.rows), tokens=layout.sizes["tokens"])
            results = self.graph_runner.run(microbatch, kind, batch, timer)
            if self._links:
                if self._relays_drops and any(row.is_prompt for row in microbatch.rows):
                    device = self.graph_runner.device
                    results["dropped"] = torch.zeros(layout.sizes["rows"], dtype=torch.int32, device=device)
                self._exchange(self._links, results, layout.sizes["tokens"])
            step.add(microbatch, layout, results, self._gives_results)
        return step

    def read_kv(self, pages: Sequence[Sequence[int]], length: int, state: int) -> SavedCache:
        return self.cache.read(pages, length, state)

    def write_kv(self, kv: SavedCache, index: int, pages: Sequence[int]) -> None:
        self.cache.write(kv, index, pages)

    def write_state(self, kv: SavedCache, slot: int) -> None:
        self.cache.write_state(kv, slot)

    def write_adapter(self, slot: int, factors: Factors) -> None:
        for name, values in slot_contents(self._plan, factors):
            self.graph_runner.write_page(name, slot - 1, values)

    def _kind(self, microbatch: Microbatch) -> PassKind:
        rows, wants = microbatch.rows, {row.want for row in microbatch.rows} - {Want.NOTHING}
        return PassKind(
            sequence_parallel=self._splits_prompts and any(len(row.tokens) > 1 + row.drafts for row in rows),
            capped=self._capacity is not None and any(row.is_prompt for row in rows),
            samples=microbatch.samples and bool(wants),
            logits=bool(wants - {Want.TOKEN} if microbatch.samples else wants),
            images=any(row.images for row in rows),
        )

    def _batch(self, microbatch: Microbatch, kind: PassKind, layout: RowLayout, after: LaunchedStep | None) -> Batch:
        """Add to the rows' arrays what this kind of pass needs."""
        rows, arrays, sizes = microbatch.rows, layout.arrays, layout.sizes
        if kind.images and (vision := self._plan.decoder.vision):
            add_images(layout, rows, vision, self._plan.decoder.head.layer.hidden)
        if isinstance(first := self._plan.decoder.embedding.layer, DraftInput):
            add_features(layout, rows, first.width)
        if kind.sequence_parallel:
            sizes["local"] = -(-sizes["tokens"] // self._plan.place.width)
            arrays["local_tokens"] = arrays["every_token"][: sizes["local"]]
        if kind.capped and self._capacity:  # only a prompt's tokens are ever dropped
            capacities = [self._capacity(len(row.tokens)) if row.is_prompt else len(row.tokens) for row in rows]
            arrays["capacity"] = padded(capacities, sizes["rows"])
            arrays["dropped"] = padded([], sizes["rows"])
        if kind.samples:
            states, shape = [row.sampling for row in rows if row.want is not Want.NOTHING], microbatch.shape
            if shape and not self._backend.fixed_shapes and not any(any(penalised_counts(each)) for each in states):
                shape = shape._replace(positions=1)  # the width of the histories, which no penalty reads
            sampling = sampling_arrays(states, shape, self._limits.vocabulary)
            arrays |= zip(SAMPLING_INPUTS, sampling.fields, strict=True)
            sizes |= sampling.sizes
        if self._watcher:
            self._watcher.watch(rows, layout)
        follows = not self.graph_runner.keeps_tokens and any(row.follows is not None for row in rows)
        if not (follows or self._receives):
            return Batch(arrays, sizes)
        return Batch(arrays, sizes, partial(self._complete, rows, layout, after if follows else None))

    def _complete(
        self, rows: Sequence[Row], layout: RowLayout, after: LaunchedStep | None, inputs: dict[str, Tensor]
    ) -> None:
        """Fill in the tokens that the step before sampled on the device, and the hidden states from elsewhere."""
        tokens = inputs["tokens"]
        if after is not None:
            spans = zip(layout.token_ranges, rows, strict=True)
            blanks = {span.start: row.follows for span, row in spans if row.follows is not None}
            places = to_device(torch.tensor(list(blanks), device="cpu"), tokens.device)
            tokens.index_copy_(0, places, after.sampled_tokens(list(blanks.values())))
            if "sampling.history" in inputs:  # it starts with each row's newest token
                inputs["sampling.history"][:, 0] = tokens.index_select(0, inputs["logit_index"])
        if self._host_embedding:
            inputs["hidden"] = self._host_embedding(tokens, inputs["positions"], layout.arrays.get("token_types"))
            if self._watcher and "is_image" not in inputs:
                self._watcher(0, inputs["hidden"])
        elif self._links and self._links.before:
            width = self._plan.decoder.head.layer.hidden
            inputs["hidden"] = self._links.before.receive(tokens.new_empty((len(tokens), width), dtype=torch.float32))

    def _exchange(self, links: RankLinks, results: Results, tokens: int) -> None:
        """After a pass: hand its output to the next pipeline stage, or gather the sampling head's shards of logits."""
        if "dropped" in results and links.before:
            dropped = torch.as_tensor(results["dropped"])
            results["dropped"] = dropped + links.before.receive(torch.empty_like(dropped))
        if self._earlier_taps and links.before:
            like = torch.empty(tokens, self._earlier_taps, dtype=torch.float32, device=self.graph_runner.device)
            local_taps = [torch.as_tensor(results["taps"])] if "taps" in results else []
            results["taps"] = torch.cat([links.before.receive(like), *local_taps], dim=1)
        if links.after:
            for name in ("hidden", "dropped", "taps"):
                if name in results:
                    links.after.send(torch.as_tensor(results[name]))
        elif "logits" in results and results["logits"].shape[1] < self._plan.decoder.outputs:
            shards = links.stage.gather(torch.as_tensor(results["logits"])).chunk(links.stage.size)
            results["logits"] = torch.cat(shards, dim=1)[:, : self._limits.vocabulary]


@dataclass
class _LayerWatcher:
    """Shows a hook each layer's output, with where the running pass's rows lie in it."""

    hook: HiddenStateHook
    last_layer: int

    def watch(self, rows: Sequence[Row], layout: RowLayout) -> None:
        self._rows, self._layout = rows, layout

    @torch.inference_mode()
    def __call__(self, layer: int, hidden: Tensor) -> None:
        spans = self._layout.logit_ranges if layer == self.last_layer else self._layout.token_ranges
        self.hook(layer, hidden, list(zip(self._rows, spans, strict=True)))
