"""A program's graph: a pipeline stage's embedding, blocks and head, joined into one that all its ranks run.

    (*weights, *KV pools, integers, floats) -> logits or hidden states, then what was drawn, then what was dropped

The pools are written in place. Everything else that a step takes travels in two flat tensors, so in two copies. That
includes a rank's groups: as weights, they would be missing from the programs that never read the rank's index.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ..._progress import track
from ...errors import CompilationError
from ...ops import Rows
from ...ops.collectives import GROUP_WORDS
from ...ops.graph import Graph, Operand
from ...ops.sampling import SamplingTensors
from .portability import UnportableError, check_values
from .programs import Program
from .splicing import inline
from .tracing import trace

aten = torch.ops.aten

_KINDS = (torch.int32, torch.float32)
_MADE_INSIDE = ("every_token", "own_tokens", "dropped")
_GROUP = Operand((GROUP_WORDS,), torch.int32)

_Named = tuple["Call", dict[str, Operand]]  # with its inputs


def group_name(size: int) -> str:
    return f"group{size}"


@dataclass(frozen=True)
class Call:
    """A stage in a step."""

    name: str = field(repr=False)  # for an error: "layer 3". Pipeline stages that differ only in it share programs
    graph: Graph
    leaves: tuple[int | str, ...]  # which of the rank's weights each is, or a group's name
    table: int = 0  # which table of positions a block takes


@dataclass(frozen=True)
class ByPosition:
    """Under sequence parallelism, what a prompt takes in place of the first so many blocks."""

    scatter: Call
    blocks: tuple[Call, ...]
    capped_blocks: dict[int, Call]
    rejoin: Call


@dataclass(frozen=True)
class Steps:
    """A pipeline stage's programs. Its repr holds all that is traced, and nothing of a checkpoint's or a rank's."""

    programs: tuple[Program, ...]
    weights: tuple[Operand, ...]
    embedding: Call | None
    blocks: tuple[Call, ...]
    capped_blocks: dict[int, Call]
    by_position: ByPosition | None
    head: Call | None
    sampling_head: Call | None
    pages: int  # with the scratch page
    page_size: int
    biases: int  # that a row's draw has room for
    ranks: int
    kv_group: int  # of those, that share a page's slots under flash decoding

    @property
    def group_sizes(self) -> list[int]:
        return sorted({self.ranks, self.kv_group} - {1})

    @property
    def pools(self) -> list[Operand]:
        return [block.graph.inputs[1].sized(self._pool_sizes) for block in self.blocks]

    @property
    def _pool_sizes(self) -> dict[str, int]:
        return {"pages": self.pages, "page_slots": self.page_size // self.kv_group}

    def inputs(self, program: Program) -> dict[str, Operand]:
        """What the host provides, by name."""
        calls = self._calls(program)
        inputs = {
            name: operand
            for _, operands in calls
            for name, operand in operands.items()
            if name not in (*_MADE_INSIDE, "hidden") and not name.startswith("kv")
        }
        inputs |= {group_name(size): _GROUP for size in self.group_sizes}
        return inputs if self.embedding else inputs | {"hidden": calls[0][1]["hidden"]}

    def outputs(self, program: Program) -> list[str]:
        results = ["logits", *["drawn"] * program.samples] if self.head else ["hidden"]
        return results + ["dropped"] * bool(program.share is not None and self.capped_blocks)

    def idle_inputs(self, program: Program) -> tuple[Tensor, ...]:
        """Every row is padding, so only the scratch page is written."""
        inputs = self.inputs(program)
        return pack(inputs, {name: _filled(own, 0) for name, own in inputs.items()})

    def check(self) -> None:
        """Raises CompilationError, with the op and the layer, if a program breaks a rule."""
        self._stages(True)

    def graphs(self, checks: bool = True) -> dict[Program, fx.GraphModule]:
        """Programs that have been compiled need no checks."""
        return {program: self._join(program, stages) for program, stages in self._stages(checks).items()}

    def _stages(self, checks: bool) -> dict[Program, list[fx.GraphModule]]:
        """Each program's, traced. Layers of one kind are traced once, so this takes no longer with depth."""
        traced: dict[str, fx.GraphModule] = {}
        stages: dict[Program, list[fx.GraphModule]] = {program: [] for program in self.programs}
        for program in track(self.programs, "Checking programs against Neuron's rules" if checks else "Tracing"):
            for call, operands in self._calls(program):
                if (key := repr((call.graph, list(operands.values()), program.kernel))) not in traced:
                    traced[key] = self._trace(program, call, operands, checks)
                stages[program].append(traced[key])
        return stages

    def _own(self, program: Program) -> int:
        """A rank's tokens under sequence parallelism."""
        return -(-program.tokens // self.ranks)

    def _calls(self, program: Program) -> list[_Named]:
        sizes = {"tokens": program.tokens, "own": self._own(program), "rows": program.rows, **self._pool_sizes}
        sizes |= {"table_width": -(-program.positions // self.page_size), "history": program.positions}

        def named(call: Call, *names: str, **own: int) -> _Named:
            operands = (operand.sized(sizes | own) for operand in call.graph.inputs)
            return call, dict(zip(names, operands, strict=True))

        def block(source: Steps | ByPosition, index: int) -> _Named:
            is_capped = program.share is not None and index in source.capped_blocks
            call = source.capped_blocks[index] if is_capped else source.blocks[index]
            keep, kept = ("every_token", program.tokens) if source is self else ("own_tokens", sizes["own"])
            if self.head and index == len(self.blocks) - 1:
                keep, kept = "logit_index", program.wanted
            caps = ("capacity", "dropped") if is_capped else ()
            return named(call, "hidden", f"kv{index}", f"table{call.table}", keep, *Rows._fields, *caps, kept=kept)

        calls, whole = [named(self.embedding, "tokens", "positions")] if self.embedding else [], 0
        if (split := self.by_position) and not program.generates:
            whole = len(split.blocks)
            calls += [named(split.scatter, "hidden", "own_tokens"), *(block(split, index) for index in range(whole))]
            calls.append(named(split.rejoin, "hidden", "slots"))
        calls += [block(self, index) for index in range(whole, len(self.blocks))]
        head, draws = (self.sampling_head, SamplingTensors._fields) if program.samples else (self.head, ())
        return [*calls, named(head, "hidden", *draws, tokens=program.wanted, biases=self.biases)] if head else calls

    def _join(self, program: Program, stages: list[fx.GraphModule]) -> fx.GraphModule:
        graph, constants = fx.Graph(), torch.nn.Module()
        nodes: dict[int | str, fx.Node] = {at: graph.placeholder(f"weight{at}") for at in range(len(self.weights))}
        nodes.update({f"kv{index}": graph.placeholder(f"kv{index}") for index in range(len(self.blocks))})
        flat = [graph.placeholder(name) for name in ("integers", "floats")]
        nodes.update(_unpack(graph, self.inputs(program), flat).items())
        # Just before its first use, where unpickling would move it. The native key depends on the order of nodes.
        device = graph.call_function(getattr, (flat[0], "device"))
        whole: dict[str, Any] = {"dtype": torch.int32, "device": device}
        nodes["every_token"] = graph.call_function(aten.arange.default, (program.tokens,), whole)
        if self.by_position:
            nodes["own_tokens"] = graph.call_function(aten.arange.default, (self._own(program),), whole)
        if "dropped" in self.outputs(program):
            nodes["dropped"] = graph.call_function(aten.zeros.default, ([program.rows],), whole)
        for (call, operands), stage in zip(self._calls(program), stages, strict=True):
            results = inline(graph, constants, stage, [nodes[name] for name in (*call.leaves, *operands)], device)
            nodes["hidden"] = results[0]
        nodes["drawn"], nodes["logits"] = results[0], results[-1]
        graph.output(tuple(nodes[name] for name in self.outputs(program)))
        return fx.GraphModule(constants, graph)

    def _trace(self, program: Program, call: Call, operands: dict[str, Operand], checks: bool) -> fx.GraphModule:
        try:
            module = trace(call.graph, list(operands.values()), program.kernel)
            for sample in self._extremes(program) if checks else ():
                check_values(module, [sample.get(name) for name in (*call.leaves, *operands)])
            return module
        except UnportableError as error:
            raise CompilationError(f"Neuron can't take {call.name}, in {program.name}: {error}.") from error

    def _extremes(self, program: Program) -> list[dict[int | str, Tensor]]:
        """Rows that are all padding, that end at the last position, and whose padding runs past it.

        Each is as the first rank has it, and as the last does.
        """
        stride, inputs = min(program.stride, program.positions), self.inputs(program)
        every_token = torch.arange(program.tokens, dtype=torch.int32, device="cpu")
        counted = {"every_token": every_token, "own_tokens": every_token[: self._own(program)]}
        samples: list[dict[int | str, Tensor]] = []
        for length, rank in itertools.product((0, stride, 1), sorted({0, self.ranks - 1})):
            start = program.positions - length if length and not program.kernel else 0
            values = {"length": length, "start": start, "page_table": self.pages - 1, "logit_index": program.tokens - 1}
            values |= {"slots": self.pages * self.page_size - 1, "positions": program.positions - 1}
            sample = {name: _filled(inputs[name], values[name] * bool(length)) for name in values if name in inputs}
            sample |= {group_name(size): _filled(_GROUP, rank % size) for size in self.group_sizes}
            samples.append(dict((sample | counted | {"offset": every_token[:: program.stride]}).items()))
        return samples


def _filled(operand: Operand, value: int) -> Tensor:
    return torch.full(operand.sizes, value, dtype=operand.dtype, device="cpu")


def pack(inputs: Mapping[str, Operand], tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """-> integers, floats"""
    return tuple(
        torch.cat([tensors[name].reshape(math.prod(own.sizes)) for name, own in inputs.items() if own.dtype == kind])
        for kind in _KINDS
    )


def _unpack(graph: fx.Graph, inputs: Mapping[str, Operand], flat: Sequence[fx.Node]) -> dict[str, fx.Node]:
    nodes, ends = {}, dict.fromkeys(_KINDS, 0)
    for name, operand in inputs.items():
        first = ends[operand.dtype]
        ends[operand.dtype] += math.prod(operand.sizes)
        part = graph.call_function(
            aten.slice.Tensor, (flat[_KINDS.index(operand.dtype)], 0, first, ends[operand.dtype])
        )
        nodes[name] = graph.call_function(aten.view.default, (part, list(operand.sizes)))
    return nodes
