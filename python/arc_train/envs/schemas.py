"""A tool's JSON schema from its type hints and Google-style docstring.

It equals `transformers.utils.get_json_schema`'s, down to the order of the keys, as that reaches the
prompt. Calling that would bring transformers and torch into every worker.
"""

import enum
import functools
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from arc_train.errors import BadInput

Schema = dict[str, Any]

TASK = "task"
SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
CONTAINERS = {list: "array", tuple: "array", dict: "object"}
DOCSTRING = 'say in its docstring what it does, and under "Args:" what each argument means'
HINTS = "use str, int, float, bool, Literal, Enum, and lists, tuples, dicts and unions of these"


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def schema_of(function: Callable[..., Any], *, without_task: bool = False) -> Schema:
    who = f"the tool `{getattr(function, '__qualname__', name_of(function))}`"
    if not (docstring := inspect.getdoc(function)):
        raise BadInput(f"{who} has no docstring", DOCSTRING)
    try:
        hints = typing.get_type_hints(function)
    except Exception as error:
        raise BadInput(f"{who} has type hints that cannot be read: {error}", HINTS) from error
    summary, sections = _sections(docstring)
    meanings = _meanings(sections.get("Args", ""))
    parameters: Schema = {"type": "object", "properties": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        if without_task and name == TASK:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise BadInput(f"{who} has `{parameter}`, which no call can name", "name each argument")
        if name not in hints:
            raise BadInput(f"{who} has no type hint for `{name}`", HINTS)
        if name not in meanings:
            raise BadInput(f"{who} does not describe `{name}` in its docstring", DOCSTRING)
        try:
            parameters["properties"][name] = _of_hint(hints[name]) | _described(meanings[name])
        except ValueError as error:
            raise BadInput(f"{who} has no schema for `{name}`: {error}", HINTS) from error
        if parameter.default is parameter.empty:
            parameters.setdefault("required", []).append(name)
    schema = {"name": name_of(function), "description": summary, "parameters": parameters}
    try:
        meaning = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        schema["return"] = _of_hint(hints["return"]) | meaning
    except (KeyError, ValueError):
        pass  # No model has to write the result, so it may have any type.
    return {"type": "function", "function": schema}


def _sections(docstring: str) -> tuple[str, dict[str, str]]:
    """A heading ends what is before it, and counts only if its text is on the lines below."""
    summary, *rest = re.split(r"(Args|Returns|Raises):", docstring)
    sections = zip(rest[::2], rest[1::2], strict=True)
    return summary.strip(), {name: text for name, text in sections if text.startswith("\n")}


def _meanings(section: str) -> dict[str, str]:
    """A line goes on from the one before it if it is indented deeper, or names no argument."""
    lines: dict[str, list[str]] = {}
    own: list[str] = []
    depth = len(section)
    for line in section.splitlines():
        head = re.match(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)", line)
        if head and len(head[1]) <= depth:
            depth, own = len(head[1]), lines.setdefault(head[2], [])
            line = head[3]
        own.append(line.strip())
    return {name: " ".join(filter(None, parts)) for name, parts in lines.items()}


def _described(meaning: str) -> Schema:
    """It may end in a list of values, as in `(choices: ["tea", "coffee"])`."""
    if not (found := re.fullmatch(r"(?i)(.*?)\(choices:(.*)\)", meaning)):
        return {"description": meaning}
    values = [each.strip() if isinstance(each, str) else each for each in json.loads(found[2])]
    return {"enum": values, "description": found[1].strip()}


def _of_hint(hint: object) -> Schema:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal:
        return _of_values(list(parts))
    if isinstance(hint, enum.EnumMeta):
        return _of_values([member.value for member in typing.cast(type[enum.Enum], hint)])
    if origin in (typing.Union, types.UnionType):
        options = [_of_hint(part) for part in parts if part is not types.NoneType]
        return _of_union(options) | ({"nullable": True} if types.NoneType in parts else {})
    if not isinstance(origin, type) or origin not in SCALARS | CONTAINERS:
        raise ValueError(f"{hint} is no type of JSON")
    schema: Schema = {"type": (SCALARS | CONTAINERS)[origin]}
    if origin is tuple and (len(parts) == 1 or ... in parts):
        raise ValueError(f"{hint} should be a list")
    if parts and origin is tuple:
        schema["prefixItems"] = [_of_hint(part) for part in parts]
    elif parts:
        schema["items" if origin is list else "additionalProperties"] = _of_hint(parts[-1])
    return schema


def _of_union(options: list[Schema]) -> Schema:
    if len(options) == 1:
        return options[0]
    if all(list(each) == ["type"] and isinstance(each["type"], str) for each in options):
        return {"type": _one_or_all(sorted({each["type"] for each in options}))}
    return {"anyOf": options}


def _of_values(values: list[object]) -> Schema:
    if not values or any(type(value) not in SCALARS for value in values):
        raise ValueError(f"{values} are not plain values")
    names = dict.fromkeys(SCALARS[type(value)] for value in values)
    return {"type": _one_or_all(list(names)), "enum": values}


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names
