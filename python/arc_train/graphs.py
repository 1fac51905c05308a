"""Captures the torch operators that this thread calls, to replay them on the same buffers."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Replay = Callable[[], None]

# They share a memory pool, which is freed with the last of them.
_GRAPHS: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


def capture(on_gpu: bool) -> contextlib.AbstractContextManager[Replay]:
    return _cuda_graph() if on_gpu else _recording()


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


@contextlib.contextmanager
def _cuda_graph() -> Iterator[Replay]:
    graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in _GRAPHS), None)
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        # NCCL's watchdog calls CUDA from a thread of its own meanwhile.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield graph.replay
        finally:
            graph.capture_end()
    _GRAPHS.add(graph)


@contextlib.contextmanager
def _recording() -> Iterator[Replay]:
    recording = _Recording()
    with recording:
        yield recording.replay


class _Recording(TorchDispatchMode):
    """A CUDA graph's rules on a CPU: every buffer, shape and scalar is fixed by the capture, and
    nothing may be read on the host. It gains no speed, and lets a CPU test the replays."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Callable[[], object], object]] = []

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        call = functools.partial(func, *args, **kwargs or {})
        result = call()
        if isinstance(result, int | float):
            raise RuntimeError(f"{func} reads a tensor on the host")
        self.calls.append((call, result))
        return result

    def replay(self) -> None:
        for call, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
