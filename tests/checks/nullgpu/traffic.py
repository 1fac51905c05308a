"""Counts the bytes that each launch moves on the null GPU, and adds them to the trace.

A launch counts as reading or writing each of its tensors once. For one of our Triton kernels, those
are the launch's arguments. For one of libtorch's operators, such as a product or a copy, they are
its arguments and results. A CUDA graph counts its launches at each replay. Paged attention is left
out, because its arguments are the whole KV cache.

A tile that several programs read therefore counts once, as if it stayed in the L2 cache. A result
that the next kernel reads counts twice, as if it did not.
"""

import ctypes
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

DRIVER = ctypes.CDLL("libcuda.so.1")
DRIVER.nullgpu_note_traffic.argtypes = [ctypes.c_size_t]

PAGED_ATTENTION = {"_store_pages", "_attend_pages", "_merge_parts"}
# These operators launch nothing, although they are not declared as views.
NO_LAUNCH = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


def install() -> None:
    """From now on, the trace has the traffic of this thread's launches."""
    launch = triton.JITFunction.run

    def counting_launch(
        kernel: triton.JITFunction, *arguments: object, **options: object
    ) -> object:
        if kernel.__name__ not in PAGED_ATTENTION:
            _note(arguments)
        return launch(kernel, *arguments, **options)

    mock.patch.object(triton.JITFunction, "run", counting_launch).start()
    CountOperators().__enter__()  # type: ignore[no-untyped-call]


class CountOperators(TorchDispatchMode):
    """Notes the traffic of libtorch's own operators."""

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.namespace != "aten" or func.is_view or func.overloadpacket in NO_LAUNCH:
            return result

        # The first argument of `copy_` is only written, and so is an argument `out`.
        read = [args, {name: value for name, value in kwargs.items() if name != "out"}]
        if func.overloadpacket is aten.copy_:
            read = [args[1]]
        elif func.overloadpacket is aten.index_select:
            # Of a table such as the embedding, only the selected rows are read.
            table, _, indices = args
            read = [min(table, result, key=torch.numel), indices]
        _note(tree_leaves((read, result)))
        return result


def _note(operands: Iterable[object]) -> None:
    on_gpu = [x for x in operands if isinstance(x, torch.Tensor) and x.is_cuda]
    DRIVER.nullgpu_note_traffic(sum(x.nbytes for x in on_gpu))
