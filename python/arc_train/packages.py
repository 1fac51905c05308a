"""Finds files inside other packages without importing them, which would take seconds."""

import importlib.util
from pathlib import Path


def _folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def arckit_data() -> Path | None:
    """The folder with the real ARC datasets."""
    folder = _folder("arckit")
    return folder and folder / "data"


def libtorch() -> Path | None:
    """The folder with torch's shared libraries."""
    folder = _folder("torch")
    return folder and folder / "lib"
