"""Makes the null GPU compute real results, which is practical only for tiny models.

Each operator first runs as it would on a GPU, so that libtorch's CUDA code checks its arguments
and allocates its results. The CPU then computes the operator on the bytes behind the same
addresses, with Triton's interpreter for our kernels. During the capture of a CUDA graph, each
computation is only recorded. A replay runs the recorded computations on the captured addresses,
whatever those addresses hold by then.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from arc_train import kernels
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from nullgpu.cpu_operators import on_cpu, round_bf16_in_tritons_interpreter

Operator = torch._ops.OpOverload
aten = torch.ops.aten

DRIVER = ctypes.CDLL("libcuda.so.1")
DRIVER.nullgpu_host_address.argtypes = [ctypes.c_void_p]
DRIVER.nullgpu_host_address.restype = ctypes.c_void_p
DRIVER.nullgpu_is_capturing.restype = ctypes.c_bool

# Reading a scalar back is a copy, which the null driver has already made with real bytes.
NOTHING_TO_COMPUTE = {aten._unsafe_view, aten.record_stream, aten._local_scalar_dense}
# These operators' results are filled with NaN, to expose reads of uninitialised memory.
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
COLLECTIVES = {"reduce", "broadcast", "all_gather_single"}


def install() -> None:
    """From now on, this thread's operators on GPU tensors give real results."""
    # The first import of Triton decides whether it interprets, and a dispatch mode would import it.
    kernels.load(interpret=True)
    round_bf16_in_tritons_interpreter()

    mock.patch.object(kernels, "load").start()
    mock.patch.object(torch.cuda, "CUDAGraph", Graph).start()
    for name in COLLECTIVES & set(dir(dist)):
        mock.patch.object(dist, name, _also_over_gloo(getattr(dist, name))).start()
    ComputeOnCpu().__enter__()  # type: ignore[no-untyped-call]


class Graph(torch.cuda.CUDAGraph):
    """A CUDA graph that also records the CPU computations, and runs them on each replay."""

    # The steps of the graph that is being captured, or was captured last.
    recording: list[Callable[[], None]]

    def capture_begin(self, *arguments: Any, **options: Any) -> None:  # noqa: ANN401
        super().capture_begin(*arguments, **options)
        self.steps: list[Callable[[], None]] = []
        Graph.recording = self.steps

    def replay(self) -> None:
        super().replay()
        with _disable_current_modes():
            for step in self.steps:
                step()


class ComputeOnCpu(TorchDispatchMode):
    """Follows each operator on GPU tensors with the same operator on the CPU."""

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in inputs} | {torch.device(kwargs.get("device") or "cpu")}
        computes = not (func.is_view or func.overloadpacket in NOTHING_TO_COMPUTE)
        if not computes or func.namespace == "c10d" or all(x.type == "cpu" for x in devices):
            return func(*args, **kwargs)

        if func.namespace == "arc_train":
            result = _without_launching(func, args, kwargs, inputs)
        else:
            result = func(*args, **kwargs)

        # Only new tensors need a copy. An in-place operator writes through its arguments.
        storages = {x.untyped_storage().data_ptr() for x in inputs}
        outputs = [_on_host(x) if _is_new(x, storages) else None for x in tree_leaves(result)]
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        step = functools.partial(_compute, func, host_args, host_kwargs, outputs)
        if DRIVER.nullgpu_is_capturing():
            Graph.recording.append(step)
        else:
            step()
        return result


def _without_launching(
    func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]
) -> object:
    """Runs the Python wrapper of one of our kernels, which allocates the results, but no kernel."""
    current = torch.device("cuda", torch.cuda.current_device())
    if any(x.device != current for x in inputs):
        raise RuntimeError(f"{func} launches on {current}, but has a tensor on another device")
    with mock.patch("triton.runtime.interpreter.GridExecutor.__call__"):
        return func(*args, **kwargs)


def _compute(
    func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Any]
) -> None:
    """Runs an operator on the CPU, and copies the results into the `outputs` that are not None."""
    if func.overloadpacket in UNINITIALISED:
        if outputs[0] is not None and outputs[0].is_floating_point():
            outputs[0].fill_(torch.nan)
        return
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    values = tree_leaves(on_cpu(func)(*args, **kwargs))
    # A CUDA operator may have further results, such as its generator's state, which nothing reads.
    for output, value in zip(outputs, values, strict=False):
        if output is not None:
            output.copy_(value.reshape(output.shape))


def _is_new(result: object, storages: set[int]) -> bool:
    """Whether `result` is a non-empty tensor that shares no storage with the inputs."""
    if not isinstance(result, torch.Tensor) or result.numel() == 0:
        return False
    return result.untyped_storage().data_ptr() not in storages


def _on_host(x: object) -> object:
    """A CPU tensor that aliases a GPU tensor's bytes. Other values are returned unchanged.

    Like a CUDA graph, the alias does not keep the memory allocated. A device becomes the CPU.
    """
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return x
    if x.numel() == 0:
        return torch.empty(x.shape, dtype=x.dtype)

    storage = x.untyped_storage()
    address = DRIVER.nullgpu_host_address(storage.data_ptr())
    alias = torch._C._construct_storage_from_data_pointer(
        address, torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=x.dtype).set_(alias, x.storage_offset(), x.shape, x.stride())


def _also_over_gloo(collective: Callable[..., object]) -> Callable[..., None]:
    """The null NCCL moves no data, so this repeats a collective on the default group, over Gloo."""

    def both(first: torch.Tensor, second: object, group: dist.ProcessGroup) -> None:
        collective(first, second, group=group)
        with _disable_current_modes():
            collective(_on_host(first), _on_host(second))

    return both
