"""Loads the libraries that the Rust module links to, without `import torch` where possible: that
takes seconds."""

import ctypes
import importlib
from pathlib import Path

from arc_train import packages


def load_cpu() -> None:
    folder = packages.libtorch()
    if folder is None:
        raise ImportError("torch is not installed")
    if not _loads(str(folder / "libtorch_cpu.so")):
        # torch knows where its own dependencies are, in layouts that the loader does not.
        importlib.import_module("torch")


def load_gpu() -> None:
    """Importing torch registers its GPU kernels, which are of no use without a driver."""
    if _loads("libcuda.so.1") or Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists():
        importlib.import_module("torch")


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
