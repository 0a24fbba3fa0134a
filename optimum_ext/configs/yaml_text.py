"""Reading YAML's values as text, for each field to read by its own type: YAML would take 010 for 8."""

import re
from typing import Any

import yaml

_UNTYPED = ("config_overrides",)  # no field says what their values are, so YAML does


class _Loader(yaml.SafeLoader):
    """Reads 1e6 and 1e-5 as numbers, as JSON and YAML 1.2 do. PyYAML alone takes them for text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str) -> Any:
    try:
        return _plain(node) if (node := yaml.compose(text, yaml.SafeLoader)) else {}
    except yaml.YAMLError as cause:
        raise ValueError(cause) from cause


def _plain(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        found = {}
        for key, value in node.value:
            if (name := str(key.value)) in found:
                raise ValueError(f"{name!r} is given twice, again on line {key.start_mark.line + 1}")
            found[name] = yaml.load(yaml.serialize(value), _Loader) if name in _UNTYPED else _plain(value)
        return found
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    return None if node.tag.endswith(":null") or node.value.lower() == "none" else node.value
