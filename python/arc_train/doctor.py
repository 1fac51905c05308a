"""The checks of `arc-train doctor` that need torch or Python's library."""

import importlib
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

GIB = 1 << 30
# A few checkpoints of a 14B model's adapter, and their episodes.
ROOM_FOR_A_RUN = 10 * GIB
SECONDS_FOR_HELP = 180


class Finding(NamedTuple):
    """One that works and has a hint is a warning."""

    works: bool
    detail: str
    hint: str | None = None


def gpu() -> Finding:
    driver = _driver_version()
    torch = importlib.import_module("torch")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0 and driver is None:
        hint = "if there is one, install NVIDIA's driver, or start the container with `--gpus all`"
        return Finding(True, "there is no GPU, so the CPU is used", hint)
    if count == 0 and torch.version.cuda is None:
        detail = f"torch {torch.__version__} has no CUDA"
        return Finding(False, detail, "install the same version's CUDA build")
    if count == 0:
        cause = f": {said[0].message}" if said else ""
        detail = f"torch for CUDA {torch.version.cuda} finds no GPU with driver {driver}{cause}"
        hint = "check CUDA_VISIBLE_DEVICES; update the driver, or install torch for an older CUDA"
        return Finding(False, detail, hint)
    cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    names = ", ".join(f"{card.name} ({card.total_memory / GIB:.0f} GiB)" for card in cards)
    detail = f"{names}; driver {driver}, CUDA {torch.version.cuda}"
    try:
        for index in range(count):
            torch.ones(8, device=f"cuda:{index}").sum().item()
    except RuntimeError as error:
        hint = "see whether `nvidia-smi` shows it busy; else install a torch that is built for it"
        return Finding(False, f"{detail}: {str(error).splitlines()[0]}", hint)
    if any(card.major < 8 for card in cards):
        hint = 'bf16 and FlashAttention need an Ampere or later; this needs `model.dtype = "fp32"`'
        return Finding(True, detail, hint)
    return Finding(True, detail)


def command(program: Path, words: list[str]) -> Finding:
    """Its help imports what serving does, so a broken installation fails here too."""
    line = [str(program), *words, "MODEL", "--help"]
    hint = "run that by hand; install it again in an environment of its own"
    try:
        done = subprocess.run(
            line, input="", capture_output=True, errors="replace", timeout=SECONDS_FOR_HELP
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding(False, f"`{' '.join(line)}` fails: {error}", hint)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        return Finding(False, f"`{' '.join(line)}` fails: {cause}", hint)
    return Finding(True, f"{program} starts")


def disk(run: str | Path, download_bytes: int) -> Finding:
    from huggingface_hub.constants import HF_HUB_CACHE

    folder, cache = _existing(Path(run)), _existing(Path(HF_HUB_CACHE))
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding(False, f"cannot write to {folder}: {error.strerror}", "change `run.dir`")
    if (free := shutil.disk_usage(cache).free) < download_bytes:
        detail = f"{cache} has {free / GIB:.1f} GiB free, too little for the model"
        return Finding(False, detail, "make room, or set HF_HOME to a larger disk")
    free = shutil.disk_usage(folder).free
    shared = download_bytes if folder.stat().st_dev == cache.stat().st_dev else 0
    hint = "make room, change `run.dir`, or lower `run.keep_checkpoints`"
    detail = f"{folder} has {free / GIB:.1f} GiB free"
    return Finding(True, detail, hint if free - shared < ROOM_FOR_A_RUN else None)


def _existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def _driver_version() -> str | None:
    line = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(line, capture_output=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    first = done.stdout.strip().partition("\n")[0]
    return first if done.returncode == 0 else f"unknown (nvidia-smi: {first})"
