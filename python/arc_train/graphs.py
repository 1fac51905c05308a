"""Captures the torch operators that this thread calls as a CUDA graph."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

import torch

Replay = Callable[[], None]

# They share a memory pool, which ends with the last of them.
_GRAPHS: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


@contextlib.contextmanager
def capture() -> Iterator[Replay]:
    """Gives the function that runs the captured operators again, on the same buffers."""
    pool = next((other.pool() for other in _GRAPHS), None)
    torch.cuda.synchronize()
    if pool is None:
        # The allocator keeps the memory of a pool that has ended, and cannot free any during a
        # capture. Each RL step has a new pool, so the ended ones would fill the GPU.
        torch.cuda.empty_cache()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        # NCCL's watchdog calls CUDA from a thread of its own meanwhile.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield graph.replay
        finally:
            graph.capture_end()
    _GRAPHS.add(graph)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()
