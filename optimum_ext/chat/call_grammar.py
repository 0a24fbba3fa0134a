"""The grammar of tool calls in a model's form, with each tool's arguments held to its schema."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .forms import ARGUMENTS, NAME, CallForm
from .lark import TEXT, Lark, json_rule, regex
from .schemas import Schema, alternatives_of, json_type, types_of

_NO_ARGUMENTS = {"additionalProperties": False}
_OF_EACH_TYPE = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
_KEY = r"/[\w.-]{1,64}/"
_PATTERN_ATOM = re.compile(r"\\.|\[(?:\\.|[^\\\[\]])*\]|.", re.S)
# Keywords that llguidance can't hold for us in a value that isn't written as JSON.
_UNENFORCED = {"allOf", "not", "if", "contains", "prefixItems", "uniqueItems", "patternProperties", "propertyNames"}
_UNENFORCED |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
_DATE, _TIME = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?(Z|[+-]\d\d:\d\d)"
_HOST, _BYTE = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P((\d+[YMWD])+(T(\d+[HMS])+)?|T(\d+[HMS])+)",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": r"[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}",
    "uri": r"[a-z][a-z0-9+.-]*:[!#-;=?-Z_a-z~]+",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}

_Member = Callable[[str, str | None, Any], str]  # from what precedes a member, its key or None for any, and its schema


class Tool(NamedTuple):
    name: str
    parameters: Schema | None
    is_strict: bool  # or else what can't be enforced in its schema is ignored


def calls_after_opening(lark: Lark, form: CallForm, tools: Sequence[Tool], several: bool) -> str:
    """The rule for what follows a form's opening. Raises a ValueError if a strict schema can't be enforced."""
    call = lark.rule(" | ".join(_ToolGrammar(lark, form, tool).call() for tool in tools))
    more = f" ({lark.literal(form.between)} {call})*" if several and form.between else ""
    return f"{call}{more} {lark.literal(form.closing)}"


class _ToolGrammar:
    def __init__(self, lark: Lark, form: CallForm, tool: Tool) -> None:
        self._lark, self._form, self._tool = lark, form, tool
        self._root = {"type": "object", **(tool.parameters or _NO_ARGUMENTS)}
        self._raw_rules: dict[str, str] = {}  # by the text of a schema, which a $ref may lead back to

    def call(self) -> str:
        lark, form, name = self._lark, self._form, self._tool.name
        if form.syntax == "object":
            halves = (half.partition(NAME) for half in form.object_layout.split(ARGUMENTS))
            quoted = json.dumps(name, ensure_ascii=False)[1:-1]
            before, after = (lark.literal(start, text=quoted * len(found), then=end) for start, found, end in halves)
            return f"{before} {self._json(self._root)} {after}"
        head = lark.literal(text=name, then=form.after_name + "(" * (form.syntax == "python"))
        if form.syntax == "json":
            return f"{head} {self._raw(self._root) if form.quote else self._json(self._root)}"
        if form.syntax == "python":
            return f'{head} {self._members(self._root, ", ", self._keyword)} ")"'
        return f"{head} {self._members(self._root, form.pairs.separator, self._pair)}"

    def _json(self, schema: Any) -> str:
        """The rule for a part of the schema as JSON. Its $refs are made to point into a copy of the whole."""
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            whole = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._lark.rule(json_rule(schema if isinstance(schema, dict) else {}, not self._tool.is_strict))

    def _members(self, schema: Schema, separator: str, member: _Member) -> str:
        """The rule for an object's members, in order."""
        objects = (each for each in self._alternatives(schema) if each.get("type", "object") == "object")
        return self._lark.rule(" | ".join(self._members_of_one(each, separator, member) for each in objects))

    def _members_of_one(self, schema: Schema, separator: str, member: _Member) -> str:
        lark = self._lark
        required = [key for key in schema.get("required", ()) if isinstance(key, str)]
        properties = {**schema.get("properties", {})}
        properties |= {key: {} for key in required if key not in properties}
        if not properties and (others := schema.get("additionalProperties", {})) is not False:
            return f"({member('', None, others)} ({member(separator, None, others)})*)?"
        first = rest = '""'  # the members from here on, when none has come before, and when one has
        for key in reversed(sorted(properties) if self._form.quote else properties):  # Gemma sorts them
            is_optional, leading = key not in required, member("", key, properties[key])
            later = member(separator, key, properties[key]) if separator else leading
            first = lark.rule(f"{leading} {rest}" + f" | {first}" * is_optional)
            rest = lark.rule(f"({later}){'?' * is_optional} {rest}")
        return first

    def _key(self, before: str, key: str | None, after: str) -> str:
        literal = self._lark.literal
        return f"{literal(before)} {_KEY} {literal(after)}" if key is None else literal(before, text=key, then=after)

    def _keyword(self, before: str, key: str | None, schema: Any) -> str:
        is_switch = types_of(schema, self._root) == ("boolean",) and not {"const", "enum"} & schema.keys()
        return f"""{self._key(before, key, "=")} {'("True" | "False")' if is_switch else self._json(schema)}"""

    def _pair(self, before: str, key: str | None, schema: Any) -> str:
        pairs, options = self._form.pairs, []
        for each in self._alternatives(schema):
            if each.get("type", "string") == "string":
                mark, value = pairs.before_string, self._string(each, pairs.after_value)
            else:
                mark, value = pairs.before_other, f"{self._json(each)} {self._lark.literal(pairs.after_value)}"
            options.append(f"{self._key(before + pairs.before_key, key, mark)} {value}")
        return self._lark.rule(" | ".join(options))

    def _raw(self, schema: Any) -> str:
        """The rule for a value in JSON with bare keys, and with the form's quote around its strings."""
        if (key := json.dumps(schema)) not in self._raw_rules:
            name = self._raw_rules[key] = self._lark.name()
            self._lark.rule(" | ".join(map(self._raw_of_one_type, self._alternatives(schema))), name)
        return self._raw_rules[key]

    def _raw_of_one_type(self, schema: Schema) -> str:
        kind, quote = schema.get("type"), self._form.quote
        if kind is None:
            return " | ".join(map(self._raw, _OF_EACH_TYPE))
        if kind == "string":
            return f"{self._lark.literal(quote)} {self._string(schema, quote)}"
        if kind not in ("object", "array"):
            return self._json(schema)
        self._check_enforced(schema, "enum")
        if kind == "object":
            members = self._members(schema, ",", lambda *at: f"{self._key(at[0], at[1], ':')} {self._raw(at[2])}")
            return f'"{{" {members} "}}"'
        item, least, most = self._raw(schema.get("items")), int(schema.get("minItems", 0)), schema.get("maxItems")
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return '"[" "]"' if most == 0 else f'"[" ({item} {"" if most == 1 else more}){"" if least else "?"} "]"'

    def _string(self, schema: Schema, end: str) -> str:
        """The rule for a bare string and the mark that ends it."""
        lark, limits = self._lark, [TEXT]
        if "enum" in schema:
            return f"({' | '.join(lark.literal(text=value, then=end) for value in schema['enum'])})"
        if {"minLength", "maxLength"} & schema.keys():
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            limits.append(regex(f"(?s:.{{{int(schema.get('minLength', 0))},{most}}})"))
        if pattern := schema.get("pattern"):
            limits.append(regex(_searching(pattern)))
        if schema.get("format") in _FORMATS:
            limits.append(regex(_FORMATS[schema["format"]].replace(r"\d", "[0-9]")))
        else:
            self._check_enforced(schema, "format")
        return lark.until(end, " & ".join(limits))

    def _alternatives(self, schema: Any) -> list[Schema]:
        """Split a schema into ones that each have one type, or none for any value."""
        branches = alternatives_of(schema, self._root, self._tool.is_strict)
        return [each for branch in branches for each in self._by_type(branch)]

    def _by_type(self, schema: Schema) -> list[Schema]:
        self._check_enforced(schema)
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            kinds = dict.fromkeys(map(json_type, values))
            return [{"type": kind, "enum": [each for each in values if json_type(each) == kind]} for kind in kinds]
        return [{**schema, "type": kind} for kind in types_of(schema, self._root)] or [schema]

    def _check_enforced(self, schema: Mapping[str, Any], *others: str) -> None:
        is_json = self._form.syntax == "pairs" and schema.get("type") == "array"
        if self._tool.is_strict and not is_json and (keywords := schema.keys() & {*_UNENFORCED, *others}):
            raise ValueError(f"{min(keywords)} can't be held in this model's form of a call")


def _searching(pattern: str) -> str:
    """A pattern for the whole of any text in which this one is found. Each alternative has its own anchors."""
    alternatives, depth = [list[str]()], 0
    for atom in _PATTERN_ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    for atoms in alternatives:
        atoms[:] = atoms[1:] if atoms[:1] == ["^"] else ["(?s:.*)", *atoms]
        atoms[:] = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, "(?s:.*)"]
    return f"(?:{'|'.join(map(''.join, alternatives))})"
