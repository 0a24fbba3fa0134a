"""An artifact's model card."""

import re
import shlex
from typing import Any

import yaml

from .contents import main_settings, validation_in_words

_BEGIN, _END = "<!-- optimum-ext: each push rewrites from here -->", "<!-- optimum-ext: to here -->"
# Each comment on a line of its own, and none between them: a stray or quoted one must not take the user's text along.
_SECTION = re.compile(rf"^{_BEGIN} *$(?:(?!^{_BEGIN}).)*?^{_END}", re.MULTILINE | re.DOTALL)
_KEYWORDS = {"aes-256-gcm": {"key_file": "model.key"}, "custom": {"decrypt": "module:function"}}


def write_card(existing: str | None, contents: dict[str, Any], repo_id: str, where: dict[str, str]) -> str:
    """Of an existing card only our own section changes. `where` has the revision and subfolder, if there are any."""
    section = f"{_BEGIN}\n{_section(contents, repo_id, where)}\n{_END}"
    if existing is None or not existing.strip():
        return f"---\n{_metadata(contents)}---\n\n{section}\n"
    if earlier := _SECTION.search(existing):
        return existing[: earlier.start()] + section + existing[earlier.end() :]
    if not existing.lstrip().startswith("---"):
        existing = f"---\n{_metadata(contents)}---\n\n{existing}"
    return f"{existing.rstrip()}\n\n{section}\n"


def _metadata(contents: dict[str, Any]) -> str:
    metadata = {"library_name": "optimum-ext", "pipeline_tag": "text-generation", "tags": ["optimum-ext"]}
    if _is_on_hub(contents):
        metadata["base_model"] = contents["checkpoint_id"]
    return yaml.safe_dump(metadata)


def _section(contents: dict[str, Any], repo_id: str, where: dict[str, str]) -> str:
    keywords = where | _KEYWORDS.get(contents["encryption"], {})
    flags = [word for name, value in keywords.items() for word in (f"--{name}", value)]
    arguments = ", ".join([repr(repo_id), *(f"{name}={value!r}" for name, value in keywords.items())])
    weights = f"{contents['weight_bytes'] / 1e6:,.0f} MB" + ", encrypted" * bool(contents["encryption"])
    graphs = [
        _code(name) + (f" (torch {_code(own['torch'])})" if "torch" in own else "")
        for name, own in contents["graphs"].items()
    ]
    validation = contents["validation"]
    facts = {
        "Source": _source(contents),
        "Weights": weights if contents["has_weights"] else "none: loading fetches the source's, at that commit",
        "Compiled for": ", ".join(graphs) or "nothing: it compiles where it is first loaded",
        "Validation": validation_in_words(validation)
        + (f", run on {_code(validation['ran_on'])}" if validation else ""),
        "Written by": f"optimum-ext {_code(contents['written_by'])}, in format {contents['format_version']}",
    }
    commands = [["generate", "-m", repo_id, *flags, "--prompt", "Once upon a time"], ["serve", "-m", repo_id, *flags]]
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
                    "from optimum_ext import NeuronModelForCausalLM\n",
                    f"model = NeuronModelForCausalLM.from_pretrained({arguments})",
                    'print(model.engine.generate("Once upon a time")[0].text)',
                ],
            ),
            "Its compiled files are native code. They run only with `trust_remote_code`, or else are rebuilt.",
        ]
    )


def _is_on_hub(contents: dict[str, Any]) -> bool:
    return bool(
        contents["checkpoint_revision"] and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", contents["checkpoint_id"] or "")
    )


def _source(contents: dict[str, Any]) -> str:
    if _is_on_hub(contents):
        return f"{_code(contents['checkpoint_id'])} at {_code(contents['checkpoint_revision'])}"
    return "a local checkpoint"


def _code(text: object) -> str:
    """On one line, and as text whatever it holds."""
    plain = " ".join(str(text).split())
    fence = _fence(plain, 1)
    return f"{fence} {plain} {fence}" if "`" in plain else f"{fence}{plain}{fence}"


def _block(language: str, lines: list[str]) -> str:
    fence = _fence(text := "\n".join(lines), 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
