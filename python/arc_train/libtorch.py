"""Loads the libraries that the Rust module links to, without `import torch` where possible: that
takes seconds."""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path

from arc_train import packages
from arc_train.errors import BadInput

# By the major version of CUDA.
OLDEST_DRIVERS = {12: 525, 13: 580}
USE_THE_CPU = 'to use the CPU instead, set CUDA_VISIBLE_DEVICES=""'


def load_cpu() -> None:
    # By default OpenMP's threads spin for milliseconds after each operator. Beside another busy
    # process they then keep the core from the very thread that they wait for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    folder = packages.libtorch()
    if folder is None:
        raise ImportError("torch is not installed")
    if not _loads(str(folder / "libtorch_cpu.so")):
        # torch knows where its own dependencies are, in layouts that the loader does not.
        importlib.import_module("torch")


def gpu_count() -> int:
    """It neither starts CUDA nor needs a driver that is new enough for that."""
    if not (_loads("libcuda.so.1") or Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists()):
        return 0
    # Episodes of every length would otherwise leave memory in pieces too small to use.
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # Importing torch registers its GPU kernels.
    return int(importlib.import_module("torch").cuda.device_count())


def gpu_memory(gpu: int) -> int:
    """That GPU's size. This starts CUDA, but creates no context."""
    torch = importlib.import_module("torch")
    try:
        return int(torch.cuda.get_device_properties(gpu).total_memory)
    except RuntimeError as error:
        _check_driver(torch.version.cuda)
        cause = f"CUDA does not start: {str(error).splitlines()[0]}"
        raise BadInput(cause, f"see what `nvidia-smi` says; {USE_THE_CPU}") from error


def claim_gpu(gpu: int) -> None:
    """Makes that GPU the calling thread's, which creates a context there."""
    torch = importlib.import_module("torch")
    torch.cuda.set_device(gpu)
    # torch would choose cuDNN's attention on its own, which builds a plan for each new shape and
    # has no fallback. Training calls it by name, after a trial and with few shapes.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _check_driver(cuda: str | None) -> None:
    """Refuses a driver that is too old for torch's version of CUDA, such as "13.0"."""
    if cuda is None or not _loads("libcuda.so.1"):
        return
    supported = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(supported))
    major, minor = divmod(supported.value // 10, 100)
    needed = int(cuda.split(".")[0])
    if 0 < major < needed:
        raise BadInput(
            f"the NVIDIA driver supports CUDA {major}.{minor}, and torch needs CUDA {needed}",
            f"install driver {OLDEST_DRIVERS.get(needed, 'for that')} or later; {USE_THE_CPU}",
        )


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or less where a container or Slurm limits this process's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controller, name = line.split(":", 2)
        limit = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        for group in [Path(name), *Path(name).parents] if limit else []:
            with contextlib.suppress(OSError, ValueError):  # no limit there
                path = root / f"sys/fs/cgroup/{controller}/{group}/{limit}"
                limits.append(int(path.read_text()))
    return min(limits)


def free_gpu_memory() -> int | None:
    """What is free of this thread's GPU, or held by torch for us."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    return None


def peak_memory() -> int:
    """The most that torch has reserved on this thread's GPU, or else the most resident memory."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.max_memory_reserved())
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
