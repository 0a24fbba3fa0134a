"""Describing an artifact from its small files alone: in plain values for `inspect`, and as a model card."""

import re
import shlex
from collections import Counter
from collections.abc import Callable
from typing import Any

import yaml

from ..checkpoint.names import MODEL_CONFIG_NAME
from ..configs.neuron_config import NeuronConfig
from ..configs.tasks import CLASS_NAMES, FEATURE_EXTRACTION, GENERATING_TASKS, TEXT_GENERATION
from ..errors import CheckpointError
from .local_paths import PublicArtifact
from .manifest import GRAPHS_FOLDER, WEIGHTS_FOLDER, Manifest
from .source import Source

_BEGIN, _END = "<!-- optimum-ext: each push rewrites from here -->", "<!-- optimum-ext: to here -->"
# Each comment starts a line, with none between them: a stray or quoted one must not take the user's text along.
_SECTION = re.compile(rf"^{_BEGIN} *$(?:(?!^{_BEGIN}).)*?^{_END}", re.MULTILINE | re.DOTALL)
_KEYWORDS = {"aes-256-gcm": {"key_file": "model.key"}, "custom": {"decrypt": "module:function"}}


def require_artifact(source: Source) -> tuple[Manifest, NeuronConfig]:
    if source.manifest is None or source.saved_config is None:
        kind = "an export of optimum-neuron's" if source.saved_config else "a checkpoint"
        raise CheckpointError(f"{source.label} is {kind}, not an artifact. `plan` says what exporting it would give.")
    return source.manifest, source.saved_config


def describe_contents(source: Source, public: PublicArtifact | None = None) -> dict[str, Any]:
    """The artifact as it is on disk, or with `public` as it is pushed."""
    manifest, config = require_artifact(source)
    if public:
        manifest, config = public.manifest, NeuronConfig.from_dict(public.settings)

    def size(folder: str) -> int:
        return sum(manifest.files[name].size for name in manifest.under(folder))

    formats = Counter[str]()
    for entry in manifest.quantized:
        formats[entry.kind] += len(entry.tensors)
    validation = None if MODEL_CONFIG_NAME in source.edited else manifest.validation  # which was of another model
    settings, pinned = config.model_dump(mode="json"), manifest.checkpoint
    return {
        "format_version": manifest.format_version,
        "written_by": manifest.written_by,
        "model_type": source.json(MODEL_CONFIG_NAME).get("model_type"),
        "task": config.task or TEXT_GENERATION,
        "checkpoint_id": pinned.id if pinned else config.checkpoint_id,
        "checkpoint_revision": pinned.commit if pinned else config.checkpoint_revision,
        "provenance": manifest.provenance.model_dump(exclude_defaults=True),
        "draft_head": source.draft_head and source.draft_head.kind,
        "has_weights": pinned is None,
        "weight_bytes": size(WEIGHTS_FOLDER),
        "quantized_tensors": dict(formats),
        "calibration_tokens": manifest.calibration_tokens,
        "encryption": manifest.encryption and manifest.encryption.scheme,
        "graphs": {
            platform: {"bytes": size(f"{GRAPHS_FOLDER}/{platform}"), **toolchain}
            for platform, toolchain in manifest.toolchains.items()
        },
        "validation": validation and validation.model_dump(),
        "edited": source.edited,
        "files": len(manifest.files),
        "bytes": sum(entry.size for entry in manifest.files.values()),
        "set_by_user": sorted(config.model_fields_set),
        "neuron_config": settings,
    }


def main_settings(contents: dict[str, Any]) -> dict[str, Any]:
    """The settings worth showing: those that the user set, and a few that anyone would ask about."""
    always = ("target", "torch_dtype", "quantization", "batch_size", "sequence_length")
    settings = contents["neuron_config"]
    names = [*always, *(name for name in contents["set_by_user"] if not name.startswith("checkpoint_"))]
    return {name: settings[name] for name in names if settings.get(name) is not None}


def validation_in_words(contents: dict[str, Any], quote: Callable[[str], str] = str) -> str:
    if (validation := contents["validation"]) is None:
        return "none for the model as it is now"
    reference = "transformers" if validation["against_checkpoint"] else "the logits kept from an earlier export"
    if contents["quantized_tensors"] and validation["against_checkpoint"]:
        reference += " with the same quantized weights"
    words = f"matches {reference} over {validation['positions']:,} positions"
    words += f": worst logit error {validation['worst_error']:.2g}"
    if validation["mean_kl"] is not None:
        words += f", mean KL {validation['mean_kl']:.2g}, top-1 agreement {validation['top1_agreement']:.1%}"
    words += f", run on {quote(validation['ran_on'])}"
    if validation["quantization_kl"] is not None:
        words += f". Mean KL from the unquantized checkpoint: {validation['quantization_kl']:.2g}"
    return words


def write_card(existing: str | None, contents: dict[str, Any], repo_id: str, where: dict[str, str]) -> str:
    """Write a model card, or replace our section of an existing one. `where` has any revision and subfolder."""
    section = f"{_BEGIN}\n{_section(contents, repo_id, where)}\n{_END}"
    if existing is None or not existing.strip():
        return f"---\n{_metadata(contents)}---\n\n{section}\n"
    if earlier := _SECTION.search(existing):
        return existing[: earlier.start()] + section + existing[earlier.end() :]
    if not existing.lstrip().startswith("---"):
        existing = f"---\n{_metadata(contents)}---\n\n{existing}"
    return f"{existing.rstrip()}\n\n{section}\n"


def _metadata(contents: dict[str, Any]) -> str:
    metadata = {"library_name": "optimum-ext", "pipeline_tag": contents["task"], "tags": ["optimum-ext"]}
    if _is_on_hub(contents):
        metadata["base_model"] = contents["checkpoint_id"]
    return yaml.safe_dump(metadata)


def _section(contents: dict[str, Any], repo_id: str, where: dict[str, str]) -> str:
    keywords = where | _KEYWORDS.get(contents["encryption"], {})
    flags = [word for name, value in keywords.items() for word in (f"--{name}", value)]
    arguments = ", ".join([repr(repo_id), *(f"{name}={value!r}" for name, value in keywords.items())])
    weights = f"{contents['weight_bytes'] / 1e6:,.0f} MB{', encrypted' if contents['encryption'] else ''}"
    graphs = [
        _code(name) + (f" (torch {_code(toolchain['torch'])})" if "torch" in toolchain else "")
        for name, toolchain in contents["graphs"].items()
    ]
    pinned = f"{_code(contents['checkpoint_id'])} at {_code(contents['checkpoint_revision'])}"
    facts = {
        "Source": pinned if _is_on_hub(contents) else "a local checkpoint",
        "Weights": weights if contents["has_weights"] else "none: loading fetches the source's, at that commit",
        "Compiled for": ", ".join(graphs) or "nothing: it compiles where it is first loaded",
        "Validation": validation_in_words(contents, _code),
        "Written by": f"optimum-ext {_code(contents['written_by'])}, in format {contents['format_version']}",
    }
    task, class_name = contents["task"], CLASS_NAMES[contents["task"]]
    commands = [["generate", "-m", repo_id, *flags, "--prompt", "Once upon a time"], ["serve", "-m", repo_id, *flags]]
    call = 'model.engine.generate("Once upon a time")[0].text'
    if task == FEATURE_EXTRACTION:
        commands, class_name, call = commands[1:], "NeuronSentenceTransformers", 'model.encode(["Once upon a time"])'
    elif task not in GENERATING_TASKS:
        commands, call = [["verify", "-m", repo_id, *flags]], 'model(**model.tokenizer("Once", return_tensors="pt"))'
    return "\n\n".join(
        [
            f"# {_code(repo_id)}",
            f"A {_code(contents['model_type'])} model, exported with optimum-ext. The source's licence applies.",
            "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
            "## Settings",
            "\n".join(f"- {_code(f'{name}={value}')}" for name, value in main_settings(contents).items()),
            "## Running it",
            _block("sh", [shlex.join(["optimum-cli", "neuron", *words]) for words in commands]),
            _block(
                "python",
                [
                    f"from optimum_ext import {class_name}\n",
                    f"model = {class_name}.from_pretrained({arguments})",
                    f"print({call})",
                ],
            ),
            "Its compiled files are native code. They run only with `trust_remote_code`, or else are rebuilt.",
        ]
    )


def _is_on_hub(contents: dict[str, Any]) -> bool:
    return bool(
        contents["checkpoint_revision"] and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", contents["checkpoint_id"] or "")
    )


def _code(text: object) -> str:
    """Format text as inline Markdown code, escaping any backticks in it."""
    plain = " ".join(str(text).split())
    fence = _fence(plain, 1)
    return f"{fence} {plain} {fence}" if "`" in plain else f"{fence}{plain}{fence}"


def _block(language: str, lines: list[str]) -> str:
    fence = _fence(text := "\n".join(lines), 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
