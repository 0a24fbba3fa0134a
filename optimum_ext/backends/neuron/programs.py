"""The programs of a Neuron model: whole steps, each on one static shape. Each takes minutes to compile.

A program's graph joins a pipeline stage's embedding, blocks and head, and all the stage's ranks run it:

    (*weights, *cache tensors, integers, floats) -> hidden states or logits, then what was sampled and what was dropped

The cache is written in place. Everything else that a step takes travels in two flat tensors, so in two copies. That
includes a rank's groups: as weights, they would be missing from the programs that never read the rank's index.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from ..._progress import track
from ...configs.resolved import ResolvedConfig
from ...configs.shapes import DEFAULT_CHUNK
from ...engine.executor import MOST_SAVES
from ...errors import CompilationError
from ...ops.collectives import GROUP_WORDS
from ...ops.graph import Operand
from ...ops.sampling import FEW_BIASES
from ..backend import ModelPlan
from ..stage import GraphCall, PassKind, StageGraphs, group_name
from .portability import UnportableError, check_values
from .tracing import inline, trace

_SCORED_AT_ONCE = 128


@dataclass(frozen=True)
class Program:
    """One compiled shape: `rows` of `stride` tokens, which attend over `positions`."""

    kind: str = field(compare=False)
    rows: int
    stride: int
    positions: int
    all_logits: bool = False  # of every token, and not of one a row
    samples: bool = False
    share: Fraction | None = None  # of a row's tokens that an expert has room for, under a capacity factor
    kernel: bool = False  # the SDK's attention, for which rows must start at position 0

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.rows}x{self.stride}_over_{self.positions}"

    @property
    def tokens(self) -> int:
        return self.rows * self.stride

    @property
    def wanted(self) -> int:
        """The number of tokens that get logits."""
        return self.tokens if self.all_logits else self.rows

    @property
    def generates(self) -> bool:
        return self.kind in ("token_generation", "speculation")

    @property
    def undropped(self) -> int:
        """The longest row that the program can run without dropping an assignment to an expert."""
        return self.stride if self.share is None else min(self.stride, math.ceil(self.stride * self.share))


def programs_of(config: ResolvedConfig, share: Fraction | None) -> tuple[Program, ...]:
    """The programs of a config, which cover every call that the engine makes, with prefix caching or without."""
    contexts, lengths = config.context_lengths, config.generation_lengths
    rows, chunk, samples = config.ctx_batch_size, config.chunk_size, config.on_device_sampling
    kernel = config.attn_kernel_enabled
    programs = [Program("context_encoding", rows, size, size, False, samples, share, kernel) for size in contexts]
    for stride in sorted({min(chunk, DEFAULT_CHUNK), chunk}):
        programs += [Program("chunk", rows, stride, size, False, samples, share) for size in lengths if size >= stride]
    if share is not None:  # a preempted sequence's generated tokens are encoded again, and none of those may be dropped
        programs.append(Program("undropped_chunk", rows, chunk, lengths[-1], False, samples))
    if config.role != "prefill":
        programs += [Program("token_generation", config.tkg_batch_size, 1, size, False, samples) for size in lengths]
    if drafts := config.speculation_length:
        programs += [Program("speculation", config.tkg_batch_size, 1 + drafts, size, True) for size in lengths]
    programs = list(dict.fromkeys(programs))
    # A capacity is a share of a whole chunk, so under one a chunk can't be scored in pieces.
    scored = min(chunk, _SCORED_AT_ONCE) if share is None else chunk
    return (*programs, Program("scoring", 1, scored, lengths[-1], True, False, share))


aten = torch.ops.aten
_KINDS = (torch.int32, torch.float32)
_MADE_INSIDE = ("every_token", "local_tokens", "dropped")
_GROUP = Operand((GROUP_WORDS,), torch.int32)


@dataclass(frozen=True)
class StagePrograms:
    """A pipeline stage's programs. Its repr holds all that is traced, and nothing of a checkpoint's or a rank's."""

    programs: tuple[Program, ...]
    stage: StageGraphs
    pages: int  # with the scratch page
    page_size: int
    page_slots: int  # a rank's share of a page
    biases: int  # that a row's sampling inputs have room for
    ranks: int
    states: int  # slots for recurrent state, with the scratch one
    most_saves: int

    @classmethod
    def of(cls, plan: ModelPlan, stage: int | None) -> "StagePrograms":
        config = plan.config
        return cls(
            programs_of(config, plan.expert_share),
            plan.stage_graphs(stage, always_logits=True),  # they stay on the device unless they are wanted
            config.num_pages + 1,
            config.pa_block_size,
            config.pa_block_size // config.num_cores_per_group,
            min(FEW_BIASES, plan.vocabulary),
            config.ranks_per_stage,
            plan.states + 1,
            max(MOST_SAVES, 1 + config.speculation_length),
        )

    @property
    def weights(self) -> list[Operand]:
        """The weights as plain tensors, of which a quantized matrix has several."""
        return tree_leaves([weight.portable for weight in self.stage.weights])

    @property
    def pools(self) -> list[Operand]:
        """The cache tensors, in the order of their names in `stage.cache`."""
        sizes = {"pages": self.pages, "page_slots": self.page_slots, "states": self.states}
        return [operand.sized(sizes) for operand in self.stage.cache.values()]

    def kind(self, program: Program) -> PassKind:
        return PassKind(not program.generates, program.share is not None, program.samples, logits=True)

    def inputs(self, program: Program) -> dict[str, Operand]:
        """What the host provides, by name."""
        sizes, inputs = self._sizes(program), self.stage.inputs(self.kind(program))
        provided = {name: operand.sized(sizes) for name, operand in inputs.items() if name not in _MADE_INSIDE}
        return provided | {group_name(size): _GROUP for size in self.stage.group_sizes}

    def outputs(self, program: Program) -> list[str]:
        names = ["logits" if self.stage.head else "hidden"]
        if self.stage.head and program.samples:
            names.append("sampled")
        if "dropped" in self.stage.inputs(self.kind(program)):
            names.append("dropped")
        return names

    def idle_inputs(self, program: Program) -> tuple[Tensor, ...]:
        """Packed inputs in which every row is padding, so that only the scratch page is written."""
        return pack(self.inputs(program), {})

    def check(self) -> None:
        """Raise CompilationError, with the op and the layer, if a program breaks one of Neuron's rules."""
        self._trace_calls(True)

    def graphs(self, checks: bool = True) -> dict[Program, fx.GraphModule]:
        """Each program's graph. Programs that have been compiled need no checks."""
        return {program: self._join(program, traced) for program, traced in self._trace_calls(checks).items()}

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

    def _argument_names(self, call: GraphCall) -> list[str]:
        """The names of a call's plain weights and then its inputs."""
        names = []
        for key in tree_leaves(call.weights):
            if isinstance(key, str):
                names.append(key)
            else:
                names += self._weight_names(key)
        return [*names, *call.inputs]

    def _weight_names(self, index: int) -> list[str]:
        return [f"weight{index}_{part}" for part in range(len(tree_leaves(self.stage.weights[index].portable)))]

    def _trace_calls(self, checks: bool) -> dict[Program, list[fx.GraphModule]]:
        """Trace each program's calls. Layers of one kind are traced once, so this takes no longer with depth."""
        known: dict[str, fx.GraphModule] = {}
        traced: dict[Program, list[fx.GraphModule]] = {program: [] for program in self.programs}
        for program in track(self.programs, "Checking programs against Neuron's rules" if checks else "Tracing"):
            for call in self.stage.calls(self.kind(program)):
                operands = [operand.sized(self._sizes(program)) for operand in call.inputs.values()]
                if (key := repr((call.graph, operands, program.kernel))) not in known:
                    known[key] = self._trace(program, call, operands, checks)
                traced[program].append(known[key])
        return traced

    def _trace(self, program: Program, call: GraphCall, operands: list[Operand], checks: bool) -> fx.GraphModule:
        try:
            module = trace(call.graph, operands, program.kernel)
            for sample in self._extreme_inputs(program) if checks else ():
                check_values(module, [sample.get(name) for name in self._argument_names(call)])
            return module
        except UnportableError as error:
            raise CompilationError(f"Neuron can't take {call.label}, in {program.name}: {error}.") from error

    def _join(self, program: Program, traced: list[fx.GraphModule]) -> fx.GraphModule:
        graph, constants, sizes = fx.Graph(), torch.nn.Module(), self._sizes(program)
        weights = [name for index in range(len(self.stage.weights)) for name in self._weight_names(index)]
        nodes = {name: graph.placeholder(name) for name in weights}
        nodes |= {name: graph.placeholder(f"kv{index}") for index, name in enumerate(self.stage.cache)}
        flat = [graph.placeholder(name) for name in ("integers", "floats")]
        nodes |= _unpack(graph, self.inputs(program), flat)
        # Just before its first use, where unpickling would move it. The native key depends on the order of nodes.
        device = graph.call_function(getattr, (flat[0], "device"))
        as_indices: dict[str, Any] = {"dtype": torch.int32, "device": device}
        nodes["every_token"] = graph.call_function(aten.arange.default, (sizes["tokens"],), as_indices)
        if "local_tokens" in self.stage.inputs(self.kind(program)):
            nodes["local_tokens"] = graph.call_function(aten.arange.default, (sizes["local"],), as_indices)
        if "dropped" in self.outputs(program):
            nodes["dropped"] = graph.call_function(aten.zeros.default, ([program.rows],), as_indices)
        for call, module in zip(self.stage.calls(self.kind(program)), traced, strict=True):
            results = inline(graph, constants, module, [nodes[name] for name in self._argument_names(call)], device)
            nodes |= zip(call.outputs, results, strict=True)
        graph.output(tuple(nodes[name] for name in self.outputs(program)))
        return fx.GraphModule(constants, graph)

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
            start = program.positions - length if length and not program.kernel else 0
            largest = last_indices | {"length": length, "save_after": length, "start": start}
            sample = {group_name(size): _filled(_GROUP, rank % size) for size in self.stage.group_sizes}
            for name, operand in inputs.items():
                if (value := largest.get(name.partition(".")[0])) is not None:
                    sample[name] = _filled(operand, value if length else 0)
            samples.append(sample | fixed)
        return samples


def _filled(operand: Operand, value: int) -> Tensor:
    return torch.full(operand.sizes, value, dtype=operand.dtype, device="cpu")


def pack(inputs: Mapping[str, Operand], tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """Join a program's inputs into its integers and its floats. Zeros fill out an input that is short or absent."""
    parts: dict[torch.dtype, list[Tensor]] = {kind: [] for kind in _KINDS}
    for name, operand in inputs.items():
        flat = _filled(operand, 0).flatten()
        if name in tensors:
            flat[: tensors[name].numel()] = tensors[name].flatten()
        parts[operand.dtype].append(flat)
    return tuple(map(torch.cat, parts.values()))


def _unpack(graph: fx.Graph, inputs: Mapping[str, Operand], flat: Sequence[fx.Node]) -> dict[str, fx.Node]:
    nodes, ends = {}, dict.fromkeys(_KINDS, 0)
    for name, operand in inputs.items():
        first = ends[operand.dtype]
        ends[operand.dtype] += math.prod(operand.sizes)
        source = flat[_KINDS.index(operand.dtype)]
        part = graph.call_function(aten.slice.Tensor, (source, 0, first, ends[operand.dtype]))
        nodes[name] = graph.call_function(aten.view.default, (part, list(operand.sizes)))
    return nodes
