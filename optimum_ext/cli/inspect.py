"""Say what an artifact holds."""

import argparse
import json
from typing import Any

from ..configs.loading import LoadOptions
from .flags import add_flags, given

USAGE = "-m ARTIFACT [flags]"
_HUB_OPTIONS = ("revision", "token", "subfolder", "cache_dir", "local_files_only")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", required=True, help="An artifact: a folder or a Hub id.")
    parser.add_argument("--check", action="store_true", help="Hold every file to its digest, fetching it if need be.")
    add_flags(parser, "the Hub", LoadOptions, skip=LoadOptions.model_fields.keys() - _HUB_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    options = LoadOptions(**given(arguments, LoadOptions))

    from ..artifact.contents import describe_contents
    from ..artifact.source import Source

    contents = describe_contents(source := Source(arguments.model, options))
    if arguments.check:
        source.check_files()
    print(json.dumps(contents, indent=2) if arguments.json else _as_text(contents, arguments.check))


def _as_text(contents: dict[str, Any], is_checked: bool) -> str:
    from ..artifact.contents import main_settings, validation_in_words

    formats = "".join(f", {count} tensors in {kind}" for kind, count in contents["quantized_tensors"].items())
    if tokens := contents["calibration_tokens"]:
        formats += f", calibrated on {tokens:,} tokens"
    encryption = f", encrypted ({contents['encryption']})" if contents["encryption"] else ""
    weights = f"{contents['weight_bytes'] / 1e6:,.1f} MB{formats}{encryption}"
    graphs = [
        ("graphs", f"{name}: " + ", ".join(f"{key} {value}" for key, value in toolchain.items() if key != "bytes"))
        for name, toolchain in contents["graphs"].items()
    ]
    files = f"{contents['files']}, {contents['bytes'] / 1e6:,.1f} MB"
    if edited := ", ".join(contents["edited"]):
        files += f"; edited: {edited}"
    if is_checked:
        files += "; the rest intact" if edited else ", all intact"
    rows = [
        ("format", f"{contents['format_version']}, written by optimum-ext {contents['written_by']}"),
        ("model", f"{contents['model_type']}, for {contents['task']}"),
        ("source", " at ".join(filter(None, (contents["checkpoint_id"], contents["checkpoint_revision"])))),
        *contents["provenance"].items(),
        ("settings", ", ".join(f"{name}={value}" for name, value in main_settings(contents).items())),
        ("weights", weights if contents["has_weights"] else "none; they come from the source"),
        *([("draft head", contents["draft_head"])] if contents["draft_head"] else []),
        *(graphs or [("graphs", "none; they are compiled at the first load")]),
        ("validation", validation_in_words(contents)),
        ("files", files),
    ]
    return "\n".join(f"{name:<11} {_printable(str(value))}" for name, value in rows)


def _printable(text: str) -> str:
    """Escape control characters, since an artifact's text may come from anyone."""
    return text if text.isprintable() else repr(text)
