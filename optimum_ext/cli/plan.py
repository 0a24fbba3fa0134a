"""From config.json alone: a model's graphs, its memory, the smallest instance that holds it, and a bound on speed."""

import argparse
import itertools
import json
import shlex
from typing import Any

from pydantic import TypeAdapter

from ..configs.loading import LoadOptions
from ..configs.neuron_config import NxDNeuronConfig
from ..configs.target import CHIPS, INSTANCES, Instance
from ..configs.tasks import IMAGE_TEXT_TO_TEXT
from ..configs.validated import Positive, Validated, fold_case, suggest
from ..errors import ConfigError
from .flags import add_flags, add_model_flags, given, is_switch, model_keywords

USAGE = "-m MODEL [flags]"

_HEADROOM = "This allows 25% extra for programs and scratch memory."


class Estimate(Validated):
    prompt_tokens: Positive | None = None
    """The prompt's length in the bound on speed. By default 1024, if the settings admit that."""
    nnodes: Positive | None = None
    """Share the ranks out among so many hosts, and print each host's command."""
    trace_programs: bool = False
    """Trace each Neuron program, count its nodes, arithmetic and bytes, and bound the speed by those too."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"--instance_type takes a family, or one of {', '.join(INSTANCES)}."
    add_flags(parser, "the estimate", Estimate)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    estimate, keywords = Estimate(**given(arguments, Estimate)), model_keywords(arguments)
    instance, hosts = _named_instance(keywords), estimate.nnodes

    from ..plan.report import on_hosts, plan_report
    from ..plan.resolve import make_plan

    plan = make_plan(arguments.model, keywords, reads_weights=False)
    report = plan_report(on_hosts(plan, hosts or 1), instance, estimate.prompt_tokens, estimate.trace_programs)
    report["commands"] = hosts and _torchrun_commands(arguments.model, keywords, hosts, plan.config.world_size)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report, instance is None)))


def _torchrun_commands(model: str, keywords: dict[str, Any], hosts: int, ranks: int) -> list[str]:
    """Each host's command, without the Hub token, which is a secret, and the ranks, which torchrun assigns."""
    words = ["-m", "optimum_ext", "generate", f"--model={model}"]
    fields = NxDNeuronConfig.model_fields | LoadOptions.model_fields
    for name, value in keywords.items():
        if name in fields and is_switch(fields[name]):  # a preset gives it as text
            if value is not None:
                words.append(f"--{name}" if TypeAdapter(bool).validate_python(value) else f"--no-{name}")
        elif name not in ("token", "start_rank_id", "local_ranks_size"):
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else text}")
    return [
        f"torchrun --nnodes {hosts} --node_rank {host} --nproc_per_node {ranks // hosts} --master_addr HOST_0 "
        f"--master_port 29500 {shlex.join(words)} --prompt TEXT"
        for host in range(hosts)
    ]


def _named_instance(keywords: dict[str, Any]) -> Instance | None:
    for key in ("target", "instance_type"):
        if "." in (name := fold_case(str(keywords.get(key)))):
            if name not in INSTANCES:
                raise ConfigError(f"{name!r} is not an instance that plan knows.{suggest(name, INSTANCES)}")
            return INSTANCES[name]
    return None


def precision(settings: dict[str, Any]) -> str:
    """The settings' dtypes in words, as in "bfloat16, int8 weights, int4 experts"."""
    dense, experts, kv = (settings[name] for name in ("quantization", "expert_quantization", "kv_cache_dtype"))
    kinds = {"weights": dense, "experts": experts != dense and (experts or "unquantized"), "KV": kv}
    return ", ".join((settings["torch_dtype"], *(f"{kind} {name}" for name, kind in kinds.items() if kind)))


def _lines(report: dict[str, Any], is_chosen: bool) -> list[str]:
    settings, target = report["neuron_config"], report["target"]
    shown = ("batch_size", "sequence_length", "tp_degree", "pp_degree", "ep_degree")
    weights, kv = _size(report["weight_bytes_per_rank"]), _size(report["kv_bytes_per_rank"])
    rows = [
        ("model", f"{report['model']}, {report['parameters']:,} parameters, for {settings['task']}"),
        ("settings", ", ".join((target, precision(settings), *(f"{name} {settings[name]}" for name in shown)))),
        *_graph_rows(report["graphs"]),
        ("a rank", f"{weights} of weights and {kv} of KV"),
    ]
    if settings["task"] == IMAGE_TEXT_TO_TEXT:
        rows.append(("", "The vision tower isn't counted. It runs on the GPU if the model does, or else on the host."))
    if report["fits"]:
        where = target if target in CHIPS else "this machine"
        rows.append(("fits", f"Yes: on {where} a rank has {_size(report['memory_bytes_per_rank'])}."))
        rows.append(("", _HEADROOM if target in CHIPS else "Activations need room too, and aren't counted."))
    else:
        rows.append(("fits", f"No. {report['problem']}"))
    if bound := report["bound"]:
        if target not in CHIPS:
            rows.append(("neuron", f"The lines below are about Neuron. plan estimates no speed for {target}."))
        rows += [
            ("instance", report["instance"] + (", the smallest that holds it" if is_chosen else "")),
            ("bound", f"A roofline for {report['instance']} from AWS's figures, not a measurement. A run is slower."),
            *_bound_rows(bound, settings),
        ]
    elif advice := report["suggestion"]:
        flags = " ".join(f"--{name} {value}" for name, value in advice.items() if name != "instance")
        rows.append(("try", f"{flags} --instance_type {advice['instance']}"))
    else:
        rows.append(("try", "No degrees fit it on one instance. Use a smaller batch_size or sequence_length."))
    if traced := report["traced_bound"]:
        rows += [
            ("traced", "The same bound, by the programs' own arithmetic and bytes."),
            *_bound_rows(traced, settings),
        ]
    rows += [(f"host {host}", command) for host, command in enumerate(report["commands"] or ())]
    if report["commands"]:
        rows.append(("", "HOST_0 is host 0's address. Another command can stand in place of generate and its prompt."))
    return [f"{label:<10}{text}" for label, text in rows]


def _bound_rows(bound: dict[str, Any], settings: dict[str, Any]) -> list[tuple[str, str]]:
    if "text_seconds" in bound:
        return [
            ("", f"a text of {bound['prompt_tokens']:,} tokens: {bound['text_seconds'] * 1e3:,.2f} ms"),
            ("", f"at batch_size {settings['batch_size']}: {bound['tokens_per_second']:,.0f} tokens/s"),
        ]
    lines = [f"first token, {bound['prompt_tokens']:,} in: {bound['first_token_seconds'] * 1e3:,.1f} ms"]
    if bound["seconds_between_tokens"]:
        lines.append(f"between tokens, alone: {bound['seconds_between_tokens'] * 1e3:,.3f} ms")
        lines.append(f"at batch_size {settings['batch_size']}: {bound['tokens_per_second']:,.0f} tokens/s")
    return [("", line) for line in lines]


def _graph_rows(graphs: list[dict[str, Any]]) -> list[tuple[str, str]]:
    if not graphs or "rows" not in graphs[0]:
        return [("graphs", f"{len(graphs)}: {', '.join(graph['name'] for graph in graphs) or 'it runs eagerly'}")]
    rows = [("graphs", f"{len(graphs)}, as rows x tokens a row / positions attended")]
    for name, group in itertools.groupby(graphs, key=lambda graph: graph["name"]):
        separator = f"\n{'':<12}" if "nodes" in graphs[0] else " "
        rows.append(("", f"{name.replace('_', ' ')}:{separator}{f',{separator}'.join(map(_describe, group))}"))
    return rows


def _describe(graph: dict[str, Any]) -> str:
    shape = f"{graph['rows']}x{graph['tokens']}/{graph['positions']}"
    if "nodes" not in graph:
        return shape
    return f"{shape}: {graph['nodes']:,} nodes, {graph['flops'] / 1e9:,.1f} GFLOP, {_size(graph['bytes'])}"


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
