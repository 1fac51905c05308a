"""What a caller passes, as the plain data that Rust takes."""

import json
import os
from collections.abc import Mapping

from arc_train.errors import BadInput

Path = str | os.PathLike[str]


def to_json(value: object) -> str:
    def plain(other: object) -> object:
        if hasattr(other, "tolist"):
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        raise BadInput(f"a {type(other).__name__} is no data", "pass plain lists and dicts")

    return json.dumps(value, default=plain)
