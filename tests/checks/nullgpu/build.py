"""Compiles the null GPU's C libraries against this interpreter's torch and Triton."""

import fcntl
import functools
import hashlib
import importlib.metadata
import re
import subprocess
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("driver")
ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / "target/null-gpu"
SITE = Path(sysconfig.get_path("platlib"))
INCLUDES = ["nvidia/cu13", "nvidia/cudnn", "nvidia/nccl", "triton/backends/nvidia"]
FLAGS = ["-O1", "-fPIC", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
TORCH_LIBRARIES = ["c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc"]
# The functions to replace: the driver, the runtime, cuBLAS, NCCL and cuDNN's graph API, not cuFile.
REPLACED = re.compile(r"__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas|nccl|cudnnBackend|cudnnDestroy$")


@functools.cache
def build() -> Path:
    """Returns the folder with the libraries, after compiling them if their source has changed."""
    folder = TARGET / f"torch-{importlib.metadata.version('torch')}"
    folder.mkdir(parents=True, exist_ok=True)
    inputs = [Path(__file__), *sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()

    with (folder / "digest").open("a+") as stamp:
        # Parallel tests all call this function, and only one of them may compile.
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != digest:
            _compile(folder)
            stamp.truncate(0)
            stamp.write(digest)
    return folder


def _compile(folder: Path) -> None:
    includes = [f"-isystem{SITE / package / 'include'}" for package in INCLUDES]
    # With an older torch, NVIDIA's wheels lack a header that they include. Take it from .venv.
    includes += [f"-idirafter{path}" for path in ROOT.glob(".venv/lib/*/*/nvidia/cu13/include")]
    sources = [path for path in SOURCES.glob("*.c") if path.stem != "nvml"]
    _run(folder, "cc", *FLAGS, *includes, "-c", *sources)
    objects = [f"{path.stem}.o" for path in sources]

    # Every function that driver/ does not define becomes a stub that returns success.
    missing = _functions_in_use() - _symbols(folder, "--defined-only", *objects)
    stubs = [f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)]
    (folder / "succeeding.c").write_text("".join(stubs))

    _link(folder, "libcuda.so.1", *objects, "succeeding.c")
    _link(folder, "libnvidia-ml.so.1", SOURCES / "nvml.c")


def _functions_in_use() -> set[str]:
    """The replaced functions that libtorch or Triton calls."""
    libraries = [SITE / f"torch/lib/lib{name}.so" for name in TORCH_LIBRARIES]
    by_torch = _symbols(SITE, "--dynamic", "--undefined-only", *libraries)
    triton_source = (SITE / "triton/backends/nvidia/driver.c").read_text()
    by_triton = set(re.findall(r"\b(cu[A-Z]\w*)\(", triton_source))
    return {name for name in by_torch | by_triton | {"cuInit"} if REPLACED.match(name)}


def _symbols(folder: Path, *arguments: str | Path) -> set[str]:
    listed = _run(folder, "nm", "--format=just-symbols", *arguments)
    return {name.partition("@")[0] for name in listed.split()}


def _link(folder: Path, library: str, *inputs: str | Path) -> None:
    _run(folder, "cc", *FLAGS, "-shared", f"-Wl,-soname,{library}", "-o", "linked.so", *inputs)
    # Rename, and do not overwrite: a running program may have the old library mapped.
    (folder / "linked.so").rename(folder / library)


def _run(folder: Path, *line: str | Path) -> str:
    return subprocess.run(line, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
