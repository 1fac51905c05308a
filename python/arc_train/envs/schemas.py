"""Builds a tool's JSON schema from its type hints and its Google-style docstring.

The schema equals that of `transformers.utils.get_json_schema`, down to the order of the keys,
because the schema's text becomes part of the prompt. Calling that function would import
transformers and torch into every worker.
"""

import contextlib
import enum
import functools
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from arc_train.envs.docstrings import parse_docstring
from arc_train.errors import BadInput

Schema = dict[str, Any]

# The parameter through which a tool can receive the episode's task.
TASK_PARAMETER = "task"

SCALAR_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    types.NoneType: "null",
}
JSON_TYPES = SCALAR_TYPES | {list: "array", tuple: "array", dict: "object"}

DOCSTRING_HINT = 'say in its docstring what it does, and under "Args:" what each argument means'
TYPES_HINT = (
    "use str, int, float, bool, Literal, Enum, and lists, tuples, dicts and unions of these"
)


def name_of(function: object) -> str:
    """The name of a function, a `functools.partial` or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def schema_of(function: Callable[..., Any], *, without_task: bool = False) -> Schema:
    """With `without_task`, the parameter `task` is left out of the schema."""
    tool = f"the tool `{getattr(function, '__qualname__', name_of(function))}`"
    raw_docstring = inspect.getdoc(function)
    if not raw_docstring:
        raise BadInput(f"{tool} has no docstring", DOCSTRING_HINT)
    docstring = parse_docstring(raw_docstring)

    try:
        hints = typing.get_type_hints(function)
    except Exception as error:
        raise BadInput(f"{tool} has type hints that cannot be read: {error}", TYPES_HINT) from error

    parameters: Schema = {"type": "object", "properties": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        if without_task and name == TASK_PARAMETER:
            continue
        parameter_schema = _parameter_schema(tool, parameter, hints, docstring.arguments)
        parameters["properties"][name] = parameter_schema
        if parameter.default is Parameter.empty:
            parameters.setdefault("required", []).append(name)

    schema: Schema = {
        "name": name_of(function),
        "description": docstring.summary,
        "parameters": parameters,
    }
    # The model never has to write the result, so a type that JSON lacks is simply left out.
    if "return" in hints:
        with contextlib.suppress(ValueError):
            schema["return"] = _type_schema(hints["return"])
            if docstring.returns is not None:
                schema["return"]["description"] = docstring.returns
    return {"type": "function", "function": schema}


def _parameter_schema(
    tool: str, parameter: Parameter, hints: dict[str, Any], descriptions: dict[str, str]
) -> Schema:
    """`tool` names the tool in error messages."""
    name = parameter.name
    if parameter.kind not in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
        raise BadInput(f"{tool} has `{parameter}`, which no call can name", "name each argument")
    if name not in hints:
        raise BadInput(f"{tool} has no type hint for `{name}`", TYPES_HINT)
    if name not in descriptions:
        raise BadInput(f"{tool} does not describe `{name}` in its docstring", DOCSTRING_HINT)

    try:
        return _type_schema(hints[name]) | _description_schema(descriptions[name])
    except ValueError as error:
        raise BadInput(f"{tool} has no schema for `{name}`: {error}", TYPES_HINT) from error


def _description_schema(description: str) -> Schema:
    """A description may end with the allowed values, as in `(choices: ["tea", "coffee"])`."""
    match = re.fullmatch(r"(?i)(?P<text>.*?)\(choices:(?P<choices>.*)\)", description)
    if not match:
        return {"description": description}

    choices = json.loads(match["choices"])
    values = [choice.strip() if isinstance(choice, str) else choice for choice in choices]
    return {"enum": values, "description": match["text"].strip()}


def _type_schema(hint: object) -> Schema:
    """Raises `ValueError` for a type that JSON cannot express."""
    # For `list[int]`, the origin is `list` and the arguments are `(int,)`.
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)

    if hint is Any:
        return {}
    if origin is typing.Literal:
        return _enum_schema(list(arguments))
    if isinstance(hint, enum.EnumMeta):
        return _enum_schema([member.value for member in typing.cast(type[enum.Enum], hint)])
    if origin in (typing.Union, types.UnionType):
        return _union_schema(arguments)
    if not isinstance(origin, type) or origin not in JSON_TYPES:
        raise ValueError(f"{hint} is not a JSON type")

    schema: Schema = {"type": JSON_TYPES[origin]}
    if not arguments:
        return schema

    if origin is tuple:
        if len(arguments) == 1 or ... in arguments:
            raise ValueError(f"{hint} should be a list")
        schema["prefixItems"] = [_type_schema(argument) for argument in arguments]
    elif origin is list:
        schema["items"] = _type_schema(arguments[-1])
    else:
        schema["additionalProperties"] = _type_schema(arguments[-1])
    return schema


def _union_schema(members: tuple[object, ...]) -> Schema:
    options = [_type_schema(member) for member in members if member is not types.NoneType]
    if len(options) == 1:
        schema = options[0]
    elif all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        schema = {"type": _type_field(sorted({option["type"] for option in options}))}
    else:
        schema = {"anyOf": options}

    if types.NoneType in members:
        schema["nullable"] = True
    return schema


def _enum_schema(values: list[object]) -> Schema:
    if not values or any(type(value) not in SCALAR_TYPES for value in values):
        raise ValueError(f"{values} are not plain values")

    # A dict removes duplicates and keeps the order.
    type_names = dict.fromkeys(SCALAR_TYPES[type(value)] for value in values)
    return {"type": _type_field(list(type_names)), "enum": values}


def _type_field(type_names: list[str]) -> str | list[str]:
    """A schema's `type` is a list only if there are several types."""
    return type_names[0] if len(type_names) == 1 else type_names
