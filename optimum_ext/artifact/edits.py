"""An artifact's text files that have changed. A user may edit them, but a copy may also be cut short."""

import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import jinja2

from .._files import parse_json
from ..checkpoint.names import is_small_file
from ..configs.files import CONFIG_NAME
from ..errors import ArtifactError
from .manifest import Manifest

_AGAIN = "Copy or export the artifact again."
_OF_TRANSFORMERS = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def check_edits(manifest: Manifest, files: Mapping[str, bytes], need: Callable[[str], Path], label: str) -> list[str]:
    """Returns their names. `files` are the small ones that are there, as UTF-8."""
    listed = [name for name in manifest.files if name == CONFIG_NAME or is_small_file(name)]
    edits = {name: "changed" for name in listed if not manifest.matches(name, need(name))}
    edits |= {name: "added" for name in files if name not in listed}
    for name in edits.keys() & files.keys():
        _validate(name, files[name], manifest.files[name].size if name in listed else None, f"{name} of {label}")
    for name, what in edits.items():
        warnings.warn(f"{name} of {label} was {what} after export. Using it as it is.", stacklevel=2)
    return list(edits)


def _validate(name: str, data: bytes, size: int | None, label: str) -> None:
    if name.endswith(".json"):
        parse_json(data, label, ArtifactError)
    elif not data.strip():
        raise ArtifactError(f"{label} is empty. {_AGAIN}")
    elif name.endswith((".jinja", ".py")):
        try:
            if name.endswith(".py"):
                compile(data, name, "exec")
            else:
                jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
                    _OF_TRANSFORMERS.sub("", data.decode())
                )
        except (jinja2.TemplateSyntaxError, SyntaxError, ValueError) as cause:
            raise ArtifactError(f"{label} is not valid at line {getattr(cause, 'lineno', 1)}: {cause}") from cause
    elif size is not None and (not name.endswith(".txt") or len(data) < size - 1):  # a vocabulary, edited by no one
        raise ArtifactError(f"{label} doesn't match the manifest's digest. {_AGAIN}")
