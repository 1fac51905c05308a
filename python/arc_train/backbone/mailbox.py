"""Passes tensors to and from Rust, without a copy.

Rust can reach libtorch's dispatcher, but not torch's Python objects. So tensors cross as the
arguments and results of two custom operators, `put` and `take`, which work on one queue.
"""

import json
from collections import deque

import torch

_QUEUE: deque[torch.Tensor] = deque()
_LIBRARY = torch.library.Library("arc_train_mailbox", "DEF")
_LIBRARY.define("put(Tensor tensor) -> ()")
_LIBRARY.define("take(Tensor unused) -> Tensor")
_LIBRARY.impl("put", _QUEUE.append, "CompositeImplicitAutograd")
_LIBRARY.impl("take", lambda _: _QUEUE.popleft(), "CompositeImplicitAutograd")

# What a method returns to Rust: tensors, and any other result as a value for JSON.
Answer = tuple[list[torch.Tensor], object]


def call(target: object, method: str, arguments: str) -> tuple[int, str]:
    """Calls a method of `target` for Rust, without gradients.

    The method gets the tensors that Rust has put, and then the JSON object `arguments` as keyword
    arguments. It returns an `Answer` or `None`. The result of this function is the number of
    tensors that Rust can then take, and the rest of the answer as JSON.
    """
    inputs = list(_QUEUE)
    _QUEUE.clear()

    with torch.no_grad():
        answer = getattr(target, method)(*inputs, **json.loads(arguments))

    tensors, rest = answer or ([], None)
    _QUEUE.extend(tensor.detach() for tensor in tensors)
    return len(tensors), json.dumps(rest)
