"""Copies of an episode's objects, for the worker that scores its whole group."""

import base64
import io
import pickle
from typing import Any

# For one attribute. A larger one, such as a dataset, is no state of an episode.
MOST_BYTES = 1 << 20


class _Bounded(io.BytesIO):
    def write(self, data: Any, /) -> int:  # noqa: ANN401
        if self.tell() + len(data) > MOST_BYTES:
            raise OverflowError
        return super().write(data)


def pack(value: object) -> str | None:
    """None for what is too large, or cannot be pickled."""
    file = _Bounded()
    try:
        pickle.dump(value, file)
    except Exception:
        return None
    return base64.b64encode(file.getvalue()).decode()


def unpack(packed: str) -> Any:  # noqa: ANN401
    return pickle.loads(base64.b64decode(packed))


def pack_attributes(instance: object) -> dict[str, str | None]:
    """One by one, so that a connection or a lock does not cost the others."""
    state: Any = object.__getstate__(instance)
    # With `__slots__`, it is a pair of the usual attributes and the slots.
    parts = state if isinstance(state, tuple) else [state]
    return {name: pack(value) for part in parts if part for name, value in part.items()}


def with_attributes(kind: type, attributes: dict[str, str | None]) -> object:
    """An instance whose `__init__` has not run. It lacks the attributes that were not packed."""
    instance: object = object.__new__(kind)
    for name, packed in attributes.items():
        if packed is not None:
            object.__setattr__(instance, name, unpack(packed))
    return instance
