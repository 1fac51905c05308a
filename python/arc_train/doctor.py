"""The checks of `arc-train doctor` that need torch or Python's standard library.

The Rust code calls `gpu`, `command` and `disk` by name, and prints each `Finding`.
"""

import importlib
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

GIB = 1 << 30
# Room for a few checkpoints of a 14B model's adapter, and for their episodes.
BYTES_FOR_A_RUN = 10 * GIB
HELP_TIMEOUT_SECONDS = 180


class Finding(NamedTuple):
    """The result of a check. A finding that works but has a hint is shown as a warning."""

    works: bool
    detail: str
    hint: str | None = None


def gpu() -> Finding:
    """Checks that torch finds the machine's GPUs and can run a kernel on each."""
    driver = _driver_version()
    torch = importlib.import_module("torch")
    # torch gives the reason why CUDA is unavailable as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        return _explain_missing_gpu(torch, driver, caught)

    cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    names = ", ".join(f"{card.name} ({card.total_memory / GIB:.0f} GiB)" for card in cards)
    detail = f"{names}; driver {driver}, CUDA {torch.version.cuda}"

    try:
        for index in range(count):
            torch.ones(8, device=f"cuda:{index}").sum().item()
    except RuntimeError as error:
        hint = "check in `nvidia-smi` whether the GPU is busy; if not, install a torch built for it"
        return Finding(False, f"{detail}: {str(error).splitlines()[0]}", hint)

    if any(card.major < 8 for card in cards):
        hint = 'bf16 and FlashAttention need an Ampere GPU or later; set `model.dtype = "fp32"`'
        return Finding(True, detail, hint)
    return Finding(True, detail)


def _explain_missing_gpu(
    torch: ModuleType, driver: str | None, torch_warnings: list[warnings.WarningMessage]
) -> Finding:
    if driver is None:
        hint = "if there is one, install NVIDIA's driver, or start the container with `--gpus all`"
        return Finding(True, "there is no GPU, so the CPU is used", hint)

    if torch.version.cuda is None:
        detail = f"torch {torch.__version__} has no CUDA"
        return Finding(False, detail, "install the same version's CUDA build")

    cause = f": {torch_warnings[0].message}" if torch_warnings else ""
    detail = f"torch for CUDA {torch.version.cuda} finds no GPU with driver {driver}{cause}"
    hint = "check CUDA_VISIBLE_DEVICES; update the driver, or install torch for an older CUDA"
    return Finding(False, detail, hint)


def command(program: Path, arguments: list[str]) -> Finding:
    """Checks that an inference server's command starts, by asking for its `--help`.

    The help imports the same modules as serving, so a broken installation fails here too.
    """
    help_command = [str(program), *arguments, "MODEL", "--help"]
    failure = f"`{' '.join(help_command)}` fails"
    hint = "run that command by hand; reinstall the server in its own virtual environment"
    try:
        result = subprocess.run(
            help_command,
            input="",
            capture_output=True,
            errors="replace",
            timeout=HELP_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding(False, f"{failure}: {error}", hint)

    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        cause = last_line or f"status {result.returncode}"
        return Finding(False, f"{failure}: {cause}", hint)
    return Finding(True, f"{program} starts")


def disk(run: str | Path, download_bytes: int) -> Finding:
    """Checks that the folder `run` is writable, and that the run and the model's download fit."""
    from huggingface_hub.constants import HF_HUB_CACHE

    run_folder = _nearest_existing(Path(run))
    cache_folder = _nearest_existing(Path(HF_HUB_CACHE))
    try:
        tempfile.TemporaryFile(dir=run_folder).close()
    except OSError as error:
        return Finding(False, f"cannot write to {run_folder}: {error.strerror}", "change `run.dir`")

    free_in_cache = shutil.disk_usage(cache_folder).free
    if free_in_cache < download_bytes:
        detail = f"{cache_folder} has {free_in_cache / GIB:.1f} GiB free, too little for the model"
        return Finding(False, detail, "make room, or set HF_HOME to a larger disk")

    free_for_run = shutil.disk_usage(run_folder).free
    detail = f"{run_folder} has {free_for_run / GIB:.1f} GiB free"
    if run_folder.stat().st_dev == cache_folder.stat().st_dev:
        free_for_run -= download_bytes
    if free_for_run < BYTES_FOR_A_RUN:
        return Finding(True, detail, "make room, change `run.dir`, or lower `run.keep_checkpoints`")
    return Finding(True, detail)


def _nearest_existing(path: Path) -> Path:
    """The path itself, or else its closest ancestor that exists."""
    path = path.absolute()
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def _driver_version() -> str | None:
    """The version of NVIDIA's driver. `None` if `nvidia-smi` cannot be run."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(query, capture_output=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    first_line = result.stdout.strip().partition("\n")[0]
    return first_line if result.returncode == 0 else f"unknown (nvidia-smi: {first_line})"
