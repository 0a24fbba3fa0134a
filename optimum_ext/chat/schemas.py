"""What we read from a JSON schema ourselves: whether it is small enough to compile, and the types that it allows."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 256 << 10, 2000

Schema = Mapping[str, Any]

_MOST_BRANCHES = 64  # of one value's schema that are followed to learn its types
_MOST_ALTERNATIVES = 1024  # and to build its grammar
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$defs", "definitions"}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def check_size(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema, or raise a ValueError whose message is a clause."""
    if (size := len(schema_text := json.dumps(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    references = list(_references(schema, 1))
    if (schema_text.count('"$id"') + schema_text.count('"id": "')) <= 1:  # or one $ref could lead to several places
        references = list(dict(sorted(references)).items())
    if sum(depth for _, depth in references) > MAX_SCHEMA_DEPTH:
        raise ValueError(f"its $refs could nest more than {MAX_SCHEMA_DEPTH:,} deep")
    return schema


def _references(value: Any, depth: int) -> Iterator[tuple[str, int]]:
    """Yield each $ref with its depth. llguidance follows them by recursion, which could overflow the stack."""
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"], depth
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(inner, depth + 1)


def resolve(reference: Any, root: Schema) -> Any:
    """The part of `root` that a $ref points to, or None."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        start, *steps = unquote(reference).split("/")
        target: Any = root if start == "#" else None
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target
    return None


def types_of(schema: Any, root: Schema) -> tuple[str, ...]:
    """The JSON types that a schema allows. None are listed if it allows any, or if that can't be told."""
    types: list[Any] = []
    branches = [schema]
    for count, each in enumerate(branches):
        if count == _MOST_BRANCHES or not isinstance(each, dict):
            return ()
        listed = next((each[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(each.get(key), list)), None)
        types += ["null"] if each.get("nullable") else []
        if declared := each.get("type"):
            types += declared if isinstance(declared, list) else [declared]
        elif "const" in each or isinstance(each.get("enum"), list):
            types += map(json_type, [each["const"]] if "const" in each else each["enum"])
        else:
            branches += listed or [resolve(each.get("$ref"), root)]
    return tuple(dict.fromkeys(map(str, types)))


def alternatives_of(schema: Any, root: Schema, is_strict: bool) -> Iterator[Schema]:
    """Split a schema at each anyOf, and follow its $refs. Each branch also gets the keywords that stand beside it.

    Raises a ValueError if there are too many branches, or if a strict schema can't be split without changing it.
    """
    branches = [schema if isinstance(schema, dict) else {}]
    for each in branches:
        keyword = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if each.get(key)), None)
        if keyword is None or (keyword == "allOf" and len(each[keyword]) > 1):
            yield each
            continue
        listed = [resolve(each[keyword], root)] if keyword == "$ref" else each[keyword]
        if None in listed:
            raise ValueError(f"its {keyword} {each[keyword]!r:.80} leads nowhere")
        if len(branches) + len(listed) > _MOST_ALTERNATIVES:
            raise ValueError(f"one of its values has more than {_MOST_ALTERNATIVES:,} alternatives")
        if is_strict and keyword == "oneOf" and not all({"type", "const", "enum", "$ref"} & set(b) for b in listed):
            raise ValueError("oneOf can't be held where a value could fit several of its branches")
        siblings = {key: value for key, value in each.items() if key != keyword and key not in _ANNOTATIONS}
        branches += [_both(siblings, branch, is_strict) for branch in listed]


def _both(outer: Any, inner: Any, is_strict: bool) -> dict[str, Any]:
    """One schema with the keywords of two. Where they disagree, a schema that isn't strict takes the inner one's."""
    outer, inner = (schema if isinstance(schema, dict) else {} for schema in (outer, inner))
    both = outer | inner
    for key in sorted(outer.keys() & inner.keys() - _ANNOTATIONS):
        first, second = outer[key], inner[key]
        if key == "required":
            both[key] = list(dict.fromkeys([*first, *second]))
        elif key == "properties":
            shared = {name: _both(first[name], second[name], is_strict) for name in first.keys() & second.keys()}
            both[key] = first | second | shared
        elif key == "type" and isinstance(first, list) and second in first:
            continue
        elif is_strict and first != second:
            raise ValueError(f"{key} has one value in a branch and another beside it")
    return both


def properties_of(parameters: Schema) -> Mapping[str, Any]:
    """The schemas of a tool's arguments, by key. Those that only a branch of its anyOf declares are among them."""
    branches = parameters.get("anyOf") or parameters.get("oneOf")
    found: dict[str, Any] = {}
    for each in [*(branches[:_MOST_BRANCHES] if isinstance(branches, list) else ()), parameters]:
        inner = resolve(each["$ref"], parameters) if isinstance(each, Mapping) and "$ref" in each else each
        if isinstance(inner, Mapping) and isinstance(properties := inner.get("properties"), dict):
            found |= properties
    return found
