"""Records the torch operators that this thread calls into a CUDA graph, so that the sampler can
replay a decoding step with a single launch."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

import torch

Replay = Callable[[], None]

# The live graphs. They share one memory pool, which is released when the last graph is dropped.
_GRAPHS: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


@contextlib.contextmanager
def capture() -> Iterator[Replay]:
    """Captures the `with` block. Yields a function that replays the block on the same buffers."""
    pool = next((live_graph.pool() for live_graph in _GRAPHS), None)
    torch.cuda.synchronize()
    if pool is None:
        # The allocator caches the memory of a released pool, and cannot free any memory during a
        # capture. Each RL step makes a new pool, so the released pools would fill the GPU.
        torch.cuda.empty_cache()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        # NCCL's watchdog thread calls CUDA during the capture. "thread_local" allows those calls.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield graph.replay
        finally:
            graph.capture_end()
    _GRAPHS.add(graph)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One stream for all captures, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream()
