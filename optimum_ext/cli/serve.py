"""Serve a model through OpenAI's and Anthropic's APIs."""

import argparse
import ipaddress
import json
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from .._gc import gc_paused_for_imports
from .._progress import logger
from ..configs.validated import Count, Number, Positive, Validated, require
from ..plan.ranks import Torchrun
from ..server.access import KEY_VARIABLE, KEYS_VARIABLE, Access, check_keys, keys_in_environment, read_origins, reserve
from .flag_sources import fill_in
from .flags import add_flags, add_model_flags, given, model_keywords, show_first
from .lora_modules import add_lora_flag, load_lora_modules, read_lora_modules
from .reporting import reporting
from .system_prompt import SystemPrompt, add_system_prompt_flags

if TYPE_CHECKING:
    from ..plan.plan import Plan
    from ..runner.assets import ModelAssets
    from ..server.handoff import PrefillNode
    from ..server.replica import Replica

USAGE = "MODEL [flags]"
VARIABLE_PREFIX = "OPTIMUM_EXT_SERVE_"

_COMMON_FLAGS = "model host port api_key served_model_name sequence_length batch_size quantization tp_degree config"
_VLLMS_NAMES = {
    "max_model_len": "sequence_length",
    "max_num_seqs": "batch_size",
    "pipeline_parallel_size": "pp_degree",
    "enable_prefix_caching": "is_prefix_caching",
    "enable_chunked_prefill": "is_chunked_prefill",
}


class ServerOptions(Validated):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. By default 127.0.0.1."""
    port: Annotated[Count, Field(le=65535)] = 8080
    """By default 8080. 0 takes a free one."""
    served_model_name: Annotated[str, Field(min_length=1)] | None = None
    """The model's name in the API. By default MODEL."""
    max_queue_size: Count = 1024
    """Sequences that may wait for a place in a batch. A request beyond that gets 429. By default 1024."""
    data_parallel_size: Positive = 1
    """Copies of the model behind the one port, each on its share of the cores or devices."""
    prefill_url: str | None = None
    """A server with --role prefill, which encodes this one's prompts."""
    prefill_timeout: Annotated[Number, Field(gt=0, le=1e6)] = 60.0
    """Seconds to wait for that server before encoding a prompt here. By default 60."""
    access_log: bool = False
    """Write a line of JSON for each request to stderr, with no text of its prompt or its reply."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(parser=parser)
    parser.epilog = f"Any flag can also come from a variable, as in {VARIABLE_PREFIX}PORT=9000, or from --config."
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=argparse.SUPPRESS)
    parser.add_argument(
        "--api_key",
        action="append",
        metavar="KEY",
        help="Guards every route but /health and /ping. May be repeated, and each key has its own prefix cache. "
        f"By default ${KEY_VARIABLE}, and those in ${KEYS_VARIABLE}, with commas between.",
    )
    parser.add_argument("--no_api_key", action="store_true", help="Listen beyond loopback without a key.")
    parser.add_argument(
        "--allowed_hosts",
        action="append",
        metavar="NAMES",
        help="Host names, besides loopback's, that a server without a key answers to. With commas between.",
    )
    parser.add_argument(
        "--allowed_origins",
        action="append",
        metavar="ORIGINS",
        help="Origins whose web pages may call the server, with commas between, or *. By default none.",
    )
    # vLLM needs these four, for what the chat template and --lora_modules decide here.
    parser.add_argument("--enable_auto_tool_choice", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--tool_call_parser", help=argparse.SUPPRESS)
    parser.add_argument("--reasoning_parser", help=argparse.SUPPRESS)
    parser.add_argument(
        "--allow_non_cached_model",
        action="store_true",
        help="optimum-neuron's permission to compile what isn't cached, which is always given here.",
    )
    parser.add_argument("--enable_lora", action="store_true", help=argparse.SUPPRESS)
    add_lora_flag(parser)
    add_system_prompt_flags(parser)
    add_flags(parser, "server", ServerOptions)
    add_model_flags(parser, required=False, aliases=_VLLMS_NAMES)
    show_first(parser, "common flags", _COMMON_FLAGS.split())


def run(arguments: argparse.Namespace) -> None:
    require(not (arguments.model and arguments.positional_model), "The model is given twice. Leave out -m.")
    arguments.model = arguments.model or arguments.positional_model
    arguments.api_key = arguments.api_key or keys_in_environment(f"{VARIABLE_PREFIX}API_KEY")
    flags_in_preset = fill_in(arguments.parser, arguments, VARIABLE_PREFIX)
    require(bool(arguments.model), f"serve needs a model: a folder or a Hub id, or ${VARIABLE_PREFIX}MODEL.")
    options = ServerOptions(**given(arguments, ServerOptions))
    keys = [] if arguments.api_key is None else check_keys(arguments.api_key, "--api_key")
    keywords, system, torchrun = model_keywords(arguments, flags_in_preset), SystemPrompt(arguments), Torchrun.find()
    url, count = options.prefill_url, options.data_parallel_size
    require(url is not None or "prefill_timeout" not in arguments, "--prefill_timeout needs --prefill_url.")
    require(count == 1 or not torchrun, "--data_parallel_size starts its own processes. Run it without torchrun.")
    name, adapters = options.served_model_name or arguments.model, read_lora_modules(arguments)
    require(name not in adapters, f"--lora_modules names an adapter {name!r}, which is the model's own name.")
    with ExitStack() as stack:
        if torchrun and torchrun.rank:  # torchrun signals every rank, and rank 0 needs the others to finish its work
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        else:
            listener = stack.enter_context(reserve(options.host, options.port))
            is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
            access = Access(keys, arguments.no_api_key, arguments.allowed_hosts or (), options.host, is_loopback)
            from ..server.gateway import Gateway
            from ..server.listening import HttpServer

            server = HttpServer(Gateway(access, read_origins(arguments.allowed_origins or ()), options.access_log))
            stack.enter_context(server.listening(listener))

        with gc_paused_for_imports(freeze=True):
            from ..distributed.launch import reporting_to_rank_0
            from ..plan.serving import plan_for_serving
            from ..runner.assets import ModelAssets
            from ..server.handoff import PrefillNode
            from ..server.hosting import Replicas, start_replicas
            from ..server.running import prepare_routes, serve

        node = None if url is None else PrefillNode(url, keys[0] if keys else None, options.prefill_timeout)
        with reporting_to_rank_0():
            plan = plan_for_serving(arguments.model, keywords, count, len(adapters))
        role = plan.config.role
        require(role != "decode" or bool(node), "role='decode' needs --prefill_url. Give it, or use --role both.")
        require(role == "decode" or not node, f"--prefill_url is for a decode node, but {role=}. Use --role decode.")
        require(
            plan.config.generates or not system.is_given,
            f"A system prompt is for a model that generates, but the task is {plan.config.task}.",
        )
        replicas: Replicas
        routes = prepare_routes(plan, assets := ModelAssets(plan.source, plan.config.torch_dtype))
        if count == 1:
            replicas = [stack.enter_context(_load(plan, adapters, system, node, assets))]
        else:
            loads = [
                partial(_load_in_child, arguments.model, keywords | devices, count, adapters, system, node)
                for devices in _replica_devices(plan, count)
            ]
            replicas = stack.enter_context(start_replicas(loads))
        announce = partial(_announce, name, listener, plan, arguments.json)
        serve(server, name, plan.config.task, replicas, routes, options.max_queue_size, announce)


def _replica_devices(plan: "Plan", count: int) -> list[dict[str, Any]]:
    """Each replica's device_ids, as loading keywords."""
    if plan.backend_class.uses_host_memory:
        return [{}] * count
    ranks = plan.config.world_size
    ids = plan.source.options.device_ids or range(ranks * count)
    require(
        len(ids) == ranks * count,
        f"device_ids={list(ids)} names {len(ids)} devices, but {count} replicas have {ranks * count} ranks.",
    )
    return [{"device_ids": list(ids[index * ranks : (index + 1) * ranks])} for index in range(count)]


@contextmanager
def _load(
    plan: "Plan",
    adapters: dict[str, str],
    system: SystemPrompt,
    node: "PrefillNode | None",
    assets: "ModelAssets | None" = None,
) -> Iterator["Replica"]:
    from ..api.auto import CLASS_OF_TASK
    from ..api.model import NeuronModelForCausalLM
    from ..server.replica import Replica

    with CLASS_OF_TASK[plan.config.task](plan, is_serving=True, assets=assets) as model:
        refusals = {}
        if isinstance(model, NeuronModelForCausalLM):
            refusals = load_lora_modules(model, adapters)
            system.pin(model)
            model.assets.guidance(plan.vocabulary)  # now, and not for the first request
        yield Replica(model, system.messages, node, refusals)


@contextmanager
def _load_in_child(
    model: str, keywords: dict[str, Any], count: int, adapters: dict[str, str], *others: Any
) -> Iterator["Replica"]:
    """`_load` in a replica's process, which has to set up its logging and its plan anew."""
    from ..plan.serving import plan_for_serving

    with reporting(), _load(plan_for_serving(model, keywords, count, len(adapters)), adapters, *others) as replica:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        yield replica


def _announce(name: str, listener: socket.socket, plan: "Plan", as_json: bool, length: int) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    shown = ("batch_size", "sequence_length", "prefill_chunk_size", "is_prefix_caching", "role")
    settings = {key: getattr(plan.config, key) for key in shown}
    settings |= {"sequence_length": length, "data_parallel_size": plan.replicas}
    logger.info("Serving %r at %s/v1, with %s.", name, url, ", ".join(f"{key}={settings[key]}" for key in settings))
    if as_json:
        print(json.dumps({"url": url, "model": name} | settings), flush=True)
