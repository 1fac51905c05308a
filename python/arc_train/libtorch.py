"""Loads the libraries that the Rust module links to, without `import torch` where possible: that
takes seconds."""

import ctypes
import importlib
import os
import sys
from pathlib import Path

from arc_train import packages


def load_cpu() -> None:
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
    return count, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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
