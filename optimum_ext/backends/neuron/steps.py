"""A program's graph: the embedding, every block and the head, joined into one.

    (*weights, *KV pools, integers, floats) -> logits, then what was drawn, then what was dropped

The pools are written in place. Everything else that a step takes travels in two flat tensors, so in two copies.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..._progress import track
from ...configs.programs import Program
from ...errors import CompilationError
from ...ops import Rows
from ...ops.graph import Graph, Operand
from ...ops.sampling import Draws
from .portability import UnportableError, check_values
from .tracing import trace

aten = torch.ops.aten

_KINDS = (torch.int32, torch.float32)
_MADE_INSIDE = ("hidden", "every_token", "dropped")


@dataclass(frozen=True)
class Call:
    """A stage in a step."""

    name: str  # for an error: "layer 3"
    graph: Graph
    weights: tuple[int, ...]  # which of the model's its leaves are
    table: int = 0  # which table of positions a block takes


@dataclass(frozen=True)
class Steps:
    """A model's programs. Its repr holds all that is traced, and nothing of a checkpoint's."""

    programs: tuple[Program, ...]
    weights: tuple[Operand, ...]
    embedding: Call
    blocks: tuple[Call, ...]
    capped_blocks: dict[int, Call]
    head: Call
    sampling_head: Call | None
    pages: int  # with the scratch page
    page_size: int
    biases: int  # that a row's draw has room for

    @property
    def pools(self) -> list[Operand]:
        return [
            block.graph.inputs[1].sized({"pages": self.pages, "page_slots": self.page_size}) for block in self.blocks
        ]

    def inputs(self, program: Program) -> dict[str, Operand]:
        """What the host provides, by name."""
        return {
            name: operand
            for _, operands in self._calls(program)
            for name, operand in operands.items()
            if name not in _MADE_INSIDE and not name.startswith("kv")
        }

    def outputs(self, program: Program) -> list[str]:
        return ["logits", *["drawn"] * program.samples, *["dropped"] * (program.share is not None)]

    def idle_inputs(self, program: Program) -> tuple[Tensor, ...]:
        """Every row is padding, so only the scratch page is written."""
        inputs = self.inputs(program)
        return pack(inputs, {name: _filled(own, 0) for name, own in inputs.items()})

    def check(self) -> dict[Program, list[fx.GraphModule]]:
        """Each program's stages, traced. Raises CompilationError, with the op and the layer, if one breaks a rule.

        Layers of one kind are traced once, so this takes no longer with depth.
        """
        traced: dict[str, fx.GraphModule] = {}
        stages: dict[Program, list[fx.GraphModule]] = {program: [] for program in self.programs}
        for program in track(self.programs, "Checking programs against Neuron's rules"):
            for call, operands in self._calls(program):
                if (key := repr((call.graph, list(operands.values()), program.kernel))) not in traced:
                    traced[key] = self._trace(program, call, operands)
                stages[program].append(traced[key])
        return stages

    def graphs(self) -> dict[Program, fx.GraphModule]:
        return {program: self._join(program, stages) for program, stages in self.check().items()}

    def _calls(self, program: Program) -> list[tuple[Call, dict[str, Operand]]]:
        sizes = {"tokens": program.tokens, "rows": program.rows, "pages": self.pages, "page_slots": self.page_size}
        sizes |= {"table_width": -(-program.positions // self.page_size), "history": program.positions}

        def named(call: Call, *names: str, **own: int) -> tuple[Call, dict[str, Operand]]:
            operands = (operand.sized(sizes | own) for operand in call.graph.inputs)
            return call, dict(zip(names, operands, strict=True))

        calls = [named(self.embedding, "tokens", "positions")]
        for index, block in enumerate(self.blocks):
            is_capped = program.share is not None and index in self.capped_blocks
            caps = ("capacity", "dropped") if is_capped else ()
            is_last = index == len(self.blocks) - 1
            keep, kept = ("logit_index", program.wanted) if is_last else ("every_token", program.tokens)
            names = ("hidden", f"kv{index}", f"table{block.table}", keep, *Rows._fields, *caps)
            calls.append(named(self.capped_blocks[index] if is_capped else block, *names, kept=kept))
        head, draws = (self.sampling_head, Draws._fields) if program.samples else (self.head, ())
        assert head is not None
        return [*calls, named(head, "hidden", *draws, tokens=program.wanted, biases=self.biases)]

    def _join(self, program: Program, stages: list[fx.GraphModule]) -> fx.GraphModule:
        graph, constants = fx.Graph(), torch.nn.Module()
        weights = [graph.placeholder(f"weight{index}") for index in range(len(self.weights))]
        nodes = {f"kv{index}": graph.placeholder(f"kv{index}") for index in range(len(self.blocks))}
        flat = [graph.placeholder(name) for name in ("integers", "floats")]
        device = graph.call_function(getattr, (flat[0], "device"))
        nodes |= _unpack(graph, self.inputs(program), flat)
        whole: dict[str, Any] = {"dtype": torch.int32, "device": device}
        nodes["every_token"] = graph.call_function(aten.arange.default, (program.tokens,), whole)
        if program.share is not None:
            nodes["dropped"] = graph.call_function(aten.zeros.default, ([program.rows],), whole)
        for (call, operands), stage in zip(self._calls(program), stages, strict=True):
            arguments = [*(weights[index] for index in call.weights), *(nodes[name] for name in operands)]
            results = _inline(graph, constants, stage, arguments, device)
            nodes["hidden"] = results[0]
        nodes["drawn"], nodes["logits"] = results[0], results[-1]
        graph.output(tuple(nodes[name] for name in self.outputs(program)))
        return fx.GraphModule(constants, graph)

    def _trace(self, program: Program, call: Call, operands: dict[str, Operand]) -> fx.GraphModule:
        try:
            module = trace(call.graph, list(operands.values()), program.kernel)
            for sample in self._extremes(program):
                check_values(module, [None] * len(call.weights) + [sample.get(name) for name in operands])
            return module
        except UnportableError as error:
            raise CompilationError(f"Neuron can't take {call.name}, in {program.name}: {error}.") from error

    def _extremes(self, program: Program) -> list[dict[str, Tensor]]:
        """Rows that are all padding, rows that end at the last position, and rows whose padding runs past it."""
        stride, inputs = min(program.stride, program.positions), self.inputs(program)
        samples = []
        for length in (0, stride, 1):
            start = program.positions - length if length and not program.kernel else 0
            values = {"length": length, "start": start, "page_table": self.pages - 1, "logit_index": program.tokens - 1}
            values |= {"slots": self.pages * self.page_size - 1, "positions": program.positions - 1}
            sample = {name: _filled(inputs[name], value * bool(length)) for name, value in values.items()}
            every_token = torch.arange(program.tokens, dtype=torch.int32, device="cpu")
            samples.append(sample | {"every_token": every_token, "offset": every_token[:: program.stride]})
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


def _inline(
    graph: fx.Graph, constants: torch.nn.Module, stage: fx.GraphModule, arguments: list[fx.Node], device: fx.Node
) -> Any:
    """Append a stage, which was traced on the CPU, so that it makes its tensors on `device`. Returns its results."""
    copies = dict(zip(stage.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in stage.graph.nodes:
        if node.op == "get_attr":
            setattr(constants, name := f"constant{len(graph.nodes)}", getattr(stage, node.target))
            copies[node] = graph.call_method("to", (graph.get_attr(name), device))
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            target = aten.clone.default if node.target is aten.lift_fresh_copy.default else node.target
            copies[node] = graph.call_function(
                target, args, {**kwargs, **({"device": device} if "device" in kwargs else {})}
            )
    return fx.node.map_arg(stage.graph.output_node().args[0], copies.__getitem__)


def substitute(module: fx.GraphModule, functions: Mapping[Any, Any]) -> fx.GraphModule:
    """Have the graph call these functions in place of those ops."""
    for op, function in functions.items():
        for node in module.graph.find_nodes(op="call_function", target=op):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.call_function(function, node.args, node.kwargs))
            module.graph.erase_node(node)
    module.recompile()
    return module
