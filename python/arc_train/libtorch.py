"""Loads the torch libraries that the Rust module links to, and reports on GPUs and memory.

`import torch` takes seconds, so it is avoided wherever possible.
"""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path

from arc_train import packages
from arc_train.errors import BadInput

# The oldest NVIDIA driver that supports each major version of CUDA.
OLDEST_DRIVERS = {12: 525, 13: 580}
# The file with the memory limit, by controller. In cgroup v2 the controller has no name.
CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
CPU_HINT = 'to use the CPU instead, set CUDA_VISIBLE_DEVICES=""'


def load_cpu() -> None:
    """Loads libtorch's CPU library. This must happen before the Rust module is imported."""
    # By default OpenMP's threads spin for milliseconds after each operator. When another process is
    # busy too, the spinning threads take the core from the very thread that they are waiting for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")

    folder = packages.libtorch()
    if folder is None:
        raise ImportError("torch is not installed")
    if not _try_load(str(folder / "libtorch_cpu.so")):
        # In some installations only torch itself can find the libraries that it depends on.
        importlib.import_module("torch")


def gpu_count() -> int:
    """The number of GPUs. This neither initialises CUDA nor needs a driver new enough for that."""
    has_nvidia_driver = _try_load("libcuda.so.1") or Path("/dev/nvidiactl").exists()
    has_amd_driver = Path("/dev/kfd").exists()
    if not (has_nvidia_driver or has_amd_driver):
        return 0

    # Episodes of varying length would otherwise fragment the GPU's memory.
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # Importing torch registers its GPU kernels.
    return int(importlib.import_module("torch").cuda.device_count())


def gpu_memory(gpu: int) -> int:
    """The GPU's total memory in bytes. This initialises CUDA, but creates no context."""
    torch = importlib.import_module("torch")
    try:
        return int(torch.cuda.get_device_properties(gpu).total_memory)
    except RuntimeError as error:
        _check_driver(torch.version.cuda)
        cause = f"CUDA does not start: {str(error).splitlines()[0]}"
        raise BadInput(cause, f"see what `nvidia-smi` says; {CPU_HINT}") from error


def claim_gpu(gpu: int) -> None:
    """Makes `gpu` the calling thread's current device, which creates a CUDA context on it."""
    torch = importlib.import_module("torch")
    torch.cuda.set_device(gpu)
    # Left to itself, torch would choose cuDNN's attention, which builds a plan for each new shape
    # and has no fallback. Training calls that kernel explicitly, after a trial and with few shapes.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _check_driver(cuda: str | None) -> None:
    """Refuses a driver that is too old for torch's version of CUDA, such as "13.0"."""
    if cuda is None or not _try_load("libcuda.so.1"):
        return

    # The driver reports the newest CUDA that it supports, as 1000 * major + 10 * minor.
    supported = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(supported))
    major, minor = divmod(supported.value // 10, 100)
    needed = int(cuda.split(".")[0])
    if 0 < major < needed:
        raise BadInput(
            f"the NVIDIA driver supports CUDA {major}.{minor}, and torch needs CUDA {needed}",
            f"install driver {OLDEST_DRIVERS.get(needed, 'for that')} or later; {CPU_HINT}",
        )


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or a lower limit that a container or Slurm has set."""
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_memory, *_cgroup_memory_limits(root)])


def _cgroup_memory_limits(root: Path) -> list[int]:
    """The memory limits of this process's cgroups, and of their ancestors."""
    membership_file = root / "proc/self/cgroup"
    if not membership_file.exists():
        return []

    limits = []
    for line in membership_file.read_text().splitlines():
        _, controller, cgroup = line.split(":", 2)
        limit_file = CGROUP_LIMIT_FILES.get(controller)
        if limit_file is None:
            continue
        for group in [Path(cgroup), *Path(cgroup).parents]:
            path = root / f"sys/fs/cgroup/{controller}/{group}/{limit_file}"
            # A group without a limit has no such file, or the word "max" in it.
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(path.read_text()))
    return limits


def free_gpu_memory() -> int | None:
    """The bytes of this thread's GPU that are free or reserved by torch. `None` without CUDA."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        free_bytes, _ = torch.cuda.mem_get_info()
        return int(free_bytes + torch.cuda.memory_reserved())
    return None


def peak_memory() -> int:
    """The peak bytes reserved on this thread's GPU, or without CUDA the peak resident memory."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.max_memory_reserved())

    status = Path("/proc/self/status").read_text()
    peak_kib = int(status.split("VmHWM:")[1].split()[0])
    return peak_kib * 1024


def _try_load(library: str) -> bool:
    """Loads a shared library into the process, and returns whether that worked."""
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
