"""A pipeline stage's programs as graphs. Each joins the stage's embedding, blocks and head, and all its ranks run it:

    (*weights, *pools, integers, floats, any hidden states) -> hidden states or logits, what was sampled and dropped

The pools are written in place. What the host gives a step travels in two flat tensors, so in two copies. That includes
a rank's groups: as weights, they would be missing from the programs that never read the rank's index.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from ..._progress import track
from ...engine.executor import MOST_SAVES
from ...errors import CompilationError
from ...ops.collectives import GROUP_WORDS
from ...ops.graph import Operand
from ...ops.sampling import FEW_BIASES, TOKEN
from ..backend import ModelPlan
from ..stage import GraphCall, PassKind, StageGraphs, group_name
from .attention import indices
from .host import HEADROOM, rank_memory
from .joining import Joiner
from .kernels import laid_out, lay_out
from .portability import UnportableError, check_values
from .programs import Program, programs_of
from .tracing import COUNTING, Traced, TraceOptions, trace

_KINDS = (torch.int32, torch.float32)
_GROUP = Operand((GROUP_WORDS,), torch.int32)


@dataclass(frozen=True)
class StagePrograms:
    """A pipeline stage's programs. Its repr holds all that is traced, and nothing of a checkpoint's or a rank's."""

    programs: tuple[Program, ...]
    stage: StageGraphs
    options: TraceOptions
    pages: int  # with the scratch page
    page_size: int
    page_slots: int  # a rank's share of a page
    biases: int  # that a row's sampling inputs have room for
    ranks: int
    stages: int
    states: int  # slots for recurrent state, with the scratch one
    most_saves: int
    kept_tokens: int  # under async_mode, the slots of a pool that passes sampled tokens to the next step
    spare_copies: int = 0  # of the weights, that the device has room for

    @classmethod
    def of(cls, plan: ModelPlan, stage: int | None, kernels: Sequence[str] = ()) -> "StagePrograms":
        config = plan.config
        stage_graphs = plan.stage_graphs(stage, always_logits=True)  # they stay on the device unless they are wanted
        # Only a stage that samples has programs that differ in how they do.
        programs = [each for each in programs_of(config, plan.expert_share) if stage_graphs.head or not each.is_greedy]
        keeps_tokens = config.async_mode and config.pp_degree == 1 and not config.embedding_on_disk
        steps = cls(
            tuple(programs),
            stage_graphs,
            TraceOptions(config.torch_dtype, config.logical_nc_config, tuple(kernels)),
            pages=config.num_pages + 1,
            page_size=config.pa_block_size,
            page_slots=config.pa_block_size // config.num_cores_per_group,
            biases=min(FEW_BIASES, plan.vocabulary),
            ranks=config.ranks_per_stage,
            stages=config.pp_degree,
            states=plan.states + 1,
            most_saves=max(MOST_SAVES, 1 + config.speculation_length),
            kept_tokens=1 + 2 * config.max_batch_size if keeps_tokens else 0,  # a scratch slot, and two steps' rows
        )
        weights, pools = (sum(operand.nbytes for operand in each) for each in (stage_graphs.weights, steps.pools))
        room = rank_memory(config) / (1 + HEADROOM) - weights - pools
        return replace(steps, spare_copies=min(max(int(room // weights), 0), len(programs)))

    def like(self, program: Program) -> Program:
        """This stage's program for the steps in which the last stage runs that one."""
        return program if program in self.programs else replace(program, is_greedy=False)

    def with_kernels(self, kernels: Sequence[str]) -> "StagePrograms":
        options = self.options._replace(kernels=tuple(kernels))
        return self if options == self.options else replace(self, options=options)

    # What the device holds

    @cached_property
    def weights(self) -> list[Operand]:
        """The weights as plain tensors, of which a quantized matrix has several."""
        blanks = [torch.empty(weight.sizes, dtype=weight.dtype, device="meta") for weight in self._plain_weights]
        stored = zip(self._stored, self.arranged(blanks), strict=True)
        return [replace(self._plain_weights[members[0]], shape=(*weight.shape,)) for members, weight in stored]

    def arranged(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """From the leaves of the stage's weights to the tensors that `weights` describes."""
        return [
            lay_out([weights[index] for index in members]) if members in self._laid_out else weights[members[0]]
            for members in self._stored
        ]

    @property
    def pools(self) -> list[Operand]:
        """The cache tensors, in the order of their names in `stage.cache`, and then any kept tokens."""
        sizes = {"pages": self.pages, "page_slots": self.page_slots, "states": self.states}
        pools = [operand.sized(sizes) for operand in self.stage.cache.values()]
        return [*pools, Operand((self.kept_tokens,), torch.float32)] if self.kept_tokens else pools

    @cached_property
    def _plain_weights(self) -> list[Operand]:
        return tree_leaves([weight.portable for weight in self.stage.weights])

    @cached_property
    def _leaves(self) -> list[range]:
        """Where each of the stage's weights lies among `_plain_weights`."""
        counts = (len(tree_leaves(weight.portable)) for weight in self.stage.weights)
        return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]

    @cached_property
    def _laid_out(self) -> set[tuple[int, ...]]:
        """The sets of plain weights that a kernel takes as one tensor."""
        found = set()
        for _, call, traced in self.traces() if self.options.kernels else ():
            graph = traced.module.graph
            keys = dict(zip(graph.find_nodes(op="placeholder"), self._argument_keys(call), strict=True))
            found |= {(*map(keys.get, node.args[0]),) for node in graph.find_nodes(op="call_function", target=laid_out)}
        return found  # type: ignore[return-value]

    @cached_property
    def _stored(self) -> list[tuple[int, ...]]:
        """The plain weights in each tensor that the device holds."""
        others = set(range(len(self._plain_weights))).difference(*self._laid_out)
        return sorted([*self._laid_out, *zip(others, strict=True)])

    # What a step takes and gives

    def inputs(self, program: Program) -> dict[str, Operand]:
        """What a step is given, by name."""
        sizes, inputs = self._sizes(program), self._pass_inputs(program)
        given = {name: operand.sized(sizes) for name, operand in inputs.items() if name not in (*COUNTING, "dropped")}
        if self.kept_tokens:  # for each token the slot that has it, or 0; for each row the slot for what it samples
            given |= {"kept_from": given["tokens"], "kept_to": Operand((program.wanted,), torch.int32)}
        return given | {group_name(size): _GROUP for size in self.stage.group_sizes}

    def outputs(self, program: Program) -> list[str]:
        names = ["logits" if self.stage.head else "hidden"]
        if self.stage.head and program.samples:
            names.append("sampled")
        if self.stage.has_taps:
            names.append("taps")
        return [*names, "dropped"] if "dropped" in self._pass_inputs(program) else names

    def idle_inputs(self, program: Program) -> tuple[Tensor, ...]:
        """Packed inputs in which every row is padding, so that only the scratch page is written."""
        return pack(self.inputs(program), {})

    def _pass(self, program: Program) -> tuple[StageGraphs, PassKind]:
        stage = replace(self.stage, sampling_head=self.stage.greedy_head) if program.is_greedy else self.stage
        return stage, PassKind(
            not program.generates, program.share is not None, program.samples, True, not program.generates
        )

    def _pass_inputs(self, program: Program) -> dict[str, Operand]:
        return StageGraphs.inputs(*self._pass(program))

    def _sizes(self, program: Program) -> dict[str, int]:
        return {
            "tokens": program.tokens,
            "local": -(-program.tokens // self.ranks),
            "wanted": program.wanted,
            "rows": program.rows,
            "table_width": -(-program.positions // self.page_size),
            "history": program.positions,
            "biases": self.biases,
            "pages": self.pages,
            "page_slots": self.page_slots,
            "states": self.states,
            "saves": min(program.stride, self.most_saves),
        }

    # Tracing

    def check(self) -> None:
        """Raise CompilationError, with the op and the layer, if a program breaks one of Neuron's rules."""
        for program in track(self.programs, "Checking programs against Neuron's rules"):
            calls: dict[int, tuple[GraphCall, Traced]] = {}  # the first of each kind
            for call, traced in self._calls(program):
                calls.setdefault(id(traced), (call, traced))
            for (call, traced), sample in itertools.product(calls.values(), self._extreme_inputs(program)):
                try:
                    check_values(traced.module, [sample.get(key) for key in self._argument_keys(call)])
                except UnportableError as error:
                    raise _refusal(call, program, error) from error

    def graphs(self) -> dict[Program, fx.GraphModule]:
        return {program: self.graph(program) for program in track(self.programs, "Tracing")}

    def traces(self) -> Iterator[tuple[Program, GraphCall, Traced]]:
        return ((program, *each) for program in self.programs for each in self._calls(program))

    @cached_property
    def _known(self) -> dict[str, Traced]:
        return {}

    def _calls(self, program: Program) -> list[tuple[GraphCall, Traced]]:
        """A program's calls. Layers of one kind are traced once, so this takes no longer with depth."""
        calls, sizes = [], self._sizes(program)
        for call in StageGraphs.calls(*self._pass(program)):
            # The last part of a name is the same in every layer.
            inputs = [(name.rpartition(".")[2], operand.sized(sizes)) for name, operand in call.inputs.items()]
            if (key := repr((call.graph, inputs, program.kind, program.positions))) not in self._known:
                try:
                    self._known[key] = trace(call.graph, inputs, program, self.options)
                except UnportableError as error:
                    raise _refusal(call, program, error) from error
            calls.append((call, self._known[key]))
        return calls

    def _argument_keys(self, call: GraphCall) -> list[int | str]:
        """A call's plain weights by their indices, and its groups and inputs by their names."""
        weights = ([key] if isinstance(key, str) else self._leaves[key] for key in tree_leaves(call.weights))
        return [*itertools.chain(*weights), *call.inputs]

    def graph(self, program: Program) -> fx.GraphModule:
        joiner, inputs, nodes = Joiner(), self.inputs(program), dict[int | str, fx.Node]()
        stored = [joiner.input(f"weight{index}", operand) for index, operand in enumerate(self.weights)]
        pools = [joiner.input(f"kv{index}", operand) for index, operand in enumerate(self.pools)]
        described = (Operand((*tensor.shape,), tensor.dtype) for tensor in self.idle_inputs(program))
        flat = list(map(joiner.input, ("integers", "floats", "hidden"), described))
        for members, weight in zip(self._stored, stored, strict=True):
            nodes |= zip(members, joiner.matrices_in(weight) if members in self._laid_out else [weight], strict=True)
        nodes |= zip(self.stage.cache, pools, strict=False)
        unpack = partial(_unpack, inputs, self._sizes(program))
        nodes |= zip((*inputs, *COUNTING, "dropped"), joiner.apply(unpack, *flat), strict=True)
        if self.kept_tokens:
            nodes["tokens"] = joiner.apply(_read_last_tokens, pools[-1], nodes["kept_from"], nodes["tokens"])[0]
            if history := nodes.get("sampling.history"):
                nodes["sampling.history"] = joiner.apply(_renewed, history, nodes["tokens"], nodes["logit_index"])[0]
        for call, traced in self._calls(program):
            try:
                results = joiner.inline(traced.module, [nodes[key] for key in self._argument_keys(call)])
            except UnportableError as error:
                raise _refusal(call, program, error) from error
            nodes |= zip(call.outputs, results, strict=True)
        if "decode attention" in self.options.kernels:
            for name in filter(lambda name: name.endswith(".values"), self.stage.cache):
                joiner.change_write(nodes[name], _finite)
        if self.kept_tokens and program.samples:
            joiner.apply(_write_last_tokens, pools[-1], nodes["kept_to"], nodes["sampled"])
        return joiner.finish([nodes[name] for name in self.outputs(program)])

    def _extreme_inputs(self, program: Program) -> list[dict[str, Tensor]]:
        """Index inputs for rows that are all padding, that end at the last position, and whose padding runs past it.

        Each comes as the first rank has it, and as the last does.
        """
        stride, inputs = min(program.stride, program.positions), self.inputs(program)
        every_token = torch.arange(program.tokens, dtype=torch.int32, device="cpu")
        fixed = {"every_token": every_token, "local_tokens": every_token[: self._sizes(program)["local"]]}
        fixed["offset"] = every_token[:: program.stride]
        last_indices = {"page_table": self.pages - 1, "slots": self.pages * self.page_size - 1}
        last_indices |= {"logit_index": program.tokens - 1, "positions": program.positions - 1}
        last_indices |= dict.fromkeys(("source", "save_to"), self.states - 1)
        samples = []
        for length, rank in itertools.product((0, stride, 1), sorted({0, self.ranks - 1})):
            start = program.positions - length if length and not program.is_fresh else 0
            largest = last_indices | {"length": length, "save_after": length, "start": start}
            sample = {group_name(size): _filled(_GROUP, rank % size) for size in self.stage.group_sizes}
            for name, operand in inputs.items():
                if (value := largest.get(name.partition(".")[0])) is not None:
                    sample[name] = _filled(operand, value if length else 0)
            samples.append(sample | fixed)
        return samples


def _filled(operand: Operand, value: int) -> Tensor:
    return torch.full(operand.sizes, value, dtype=operand.dtype, device="cpu")


def _refusal(call: GraphCall, program: Program, error: UnportableError) -> CompilationError:
    return CompilationError(f"Neuron can't take {call.label}, in {program.name}: {error}.")


def pack(inputs: Mapping[str, Operand], tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """Join a program's inputs into its integers and its floats. Zeros fill out an input that is short or absent.

    Hidden states come after those two as they are, since they may be on the device already.
    """
    parts = {kind: [torch.zeros(1, dtype=kind, device="cpu")] for kind in _KINDS}  # so that neither is ever empty
    for name, operand in inputs.items():
        if name != "hidden":
            parts[operand.dtype].append(flat := _filled(operand, 0).flatten())
            if name in tensors:
                flat[: tensors[name].numel()] = tensors[name].flatten()
    packed = tuple(map(torch.cat, parts.values()))
    if "hidden" not in inputs:
        return packed
    return *packed, tensors["hidden"] if "hidden" in tensors else _filled(inputs["hidden"], 0)


# Parts of a program, which are traced.


def _unpack(inputs: Mapping[str, Operand], sizes: Mapping[str, int], *flat: Tensor) -> list[Tensor]:
    """The inputs, and then those that the program makes itself: two that count, and the dropped assignments."""
    tensors, ends = [], dict.fromkeys(_KINDS, 1)
    for name, operand in inputs.items():
        if name == "hidden":
            tensors.append(flat[2])
        else:
            first = ends[operand.dtype]
            ends[operand.dtype] += math.prod(operand.sizes)
            tensors.append(flat[_KINDS.index(operand.dtype)][first : ends[operand.dtype]].view(operand.sizes))
    counting = (indices(sizes[name], flat[0]) for name in ("tokens", "local"))
    return [*tensors, *counting, flat[0].new_zeros(sizes["rows"])]


def _finite(values: Tensor) -> Tensor:
    """The decode kernel multiplies stale values by 0, so none may be NaN. The step itself has seen them, and failed."""
    return (
        torch.where(values.abs() <= torch.finfo(values.dtype).max, values, 0.0)
        if values.is_floating_point()
        else values
    )


def _read_last_tokens(last_tokens: Tensor, slots: Tensor, tokens: Tensor) -> list[Tensor]:
    return [torch.where(slots > 0, last_tokens.index_select(0, slots), tokens.float()).int()]


def _renewed(history: Tensor, tokens: Tensor, last: Tensor) -> list[Tensor]:
    """A history starts with its row's newest token, which the host may not have read."""
    return [torch.cat((tokens.index_select(0, last)[:, None], history[:, 1:]), dim=1)]


def _write_last_tokens(last_tokens: Tensor, slots: Tensor, sampled: Tensor) -> None:
    last_tokens[slots] = sampled[:, TOKEN]
