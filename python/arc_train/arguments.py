"""Converts the arguments of the Python API to the JSON text that the Rust code takes."""

import json
import os
from collections.abc import Mapping

from arc_train.errors import BadInput

StrPath = str | os.PathLike[str]


def to_json(value: object) -> str:
    """Like `json.dumps`, but also accepts arrays, tensors, paths and any mapping."""
    return json.dumps(value, default=_to_builtin)


def _to_builtin(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    cause = f"a {type(value).__name__} cannot be written as JSON"
    raise BadInput(cause, "pass plain lists and dicts")
