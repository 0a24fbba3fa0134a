"""Reading YAML's values as text, for each field to read by its own type: YAML would take 010 for 8."""

from typing import Any

import yaml

_UNTYPED = ("config_overrides",)  # no field says what their values are, so YAML does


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
            found[name] = yaml.safe_load(yaml.serialize(value)) if name in _UNTYPED else _plain(value)
        return found
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    return None if node.tag.endswith(":null") or node.value == "None" else node.value
