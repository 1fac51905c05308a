"""Pickled copies of an episode's objects.

A group's episodes are played in different workers, and then scored together in one. The objects
that reward functions read therefore travel between workers, through Rust, as base64 text.
"""

import base64
import io
import pickle
from typing import Any

# The limit for one object. A larger attribute, such as a dataset, is not the state of an episode.
MAX_PICKLE_BYTES = 1 << 20


class _BoundedBuffer(io.BytesIO):
    """Stops pickling as soon as the limit is passed."""

    def write(self, data: Any, /) -> int:  # noqa: ANN401
        if self.tell() + len(data) > MAX_PICKLE_BYTES:
            raise OverflowError
        return super().write(data)


def pack(value: object) -> str | None:
    """Returns None if the value is too large or cannot be pickled."""
    buffer = _BoundedBuffer()
    try:
        pickle.dump(value, buffer)
    except Exception:
        return None
    return base64.b64encode(buffer.getvalue()).decode()


def unpack(packed: str) -> Any:  # noqa: ANN401
    return pickle.loads(base64.b64decode(packed))


def pack_attributes(instance: object) -> dict[str, str | None]:
    """Packs each attribute separately. One that cannot be pickled, such as a connection or a lock,
    then does not prevent copying the others."""
    state: Any = object.__getstate__(instance)
    # For a class with `__slots__`, the state is a pair: the ordinary attributes and the slots.
    namespaces = state if isinstance(state, tuple) else [state]

    packed = {}
    for namespace in namespaces:
        for name, value in (namespace or {}).items():
            packed[name] = pack(value)
    return packed


def rebuild_instance(cls: type, attributes: dict[str, str | None]) -> object:
    """Makes an instance without running `__init__`. It lacks the attributes that `pack` refused."""
    instance: object = object.__new__(cls)
    for name, packed in attributes.items():
        if packed is not None:
            object.__setattr__(instance, name, unpack(packed))
    return instance
