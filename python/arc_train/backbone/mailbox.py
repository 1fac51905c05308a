"""Tensors to and from Rust, without a copy. They cross as the arguments and results of two
operators, since Rust reaches libtorch's dispatcher and not its Python objects."""

import json
from collections import deque

import torch

_TENSORS: deque[torch.Tensor] = deque()
_LIBRARY = torch.library.Library("arc_train_mailbox", "DEF")
_LIBRARY.define("put(Tensor tensor) -> ()")
_LIBRARY.define("take(Tensor unused) -> Tensor")
_LIBRARY.impl("put", _TENSORS.append, "CompositeImplicitAutograd")
_LIBRARY.impl("take", lambda _: _TENSORS.popleft(), "CompositeImplicitAutograd")

# What a method gives Rust: tensors, and anything else as JSON.
Answer = tuple[list[torch.Tensor], object]


def call(target: object, method: str, arguments: str) -> tuple[int, str]:
    """Calls it with the tensors that Rust has put, and says how many there are to take."""
    given = list(_TENSORS)
    _TENSORS.clear()
    with torch.no_grad():
        tensors, rest = getattr(target, method)(*given, **json.loads(arguments)) or ([], None)
    _TENSORS.extend(tensor.detach() for tensor in tensors)
    return len(tensors), json.dumps(rest)
