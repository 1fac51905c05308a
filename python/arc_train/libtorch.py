"""Loads the libraries that the Rust module links to, without `import torch` where possible: that
takes seconds."""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path

from arc_train import packages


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


def survey(gpu: int) -> tuple[int, int]:
    """The number of GPUs, and the memory of that one or else of the machine. That GPU becomes
    the calling thread's."""
    count = 0
    # Importing torch registers its GPU kernels, which are of no use without a driver.
    if _loads("libcuda.so.1") or Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists():
        # Episodes of every length would otherwise leave memory in pieces too small to use.
        if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        cuda = importlib.import_module("torch").cuda
        count = cuda.device_count()
        if gpu < count:
            cuda.set_device(gpu)
            return count, cuda.get_device_properties(gpu).total_memory
    return count, host_memory()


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
