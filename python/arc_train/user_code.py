"""Imports what a config names as `file.py:name` or `module:name`, and reports its failures."""

import importlib
import importlib.util
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from arc_train.errors import BadInput

_PACKAGE = str(Path(__file__).parent)


def load(key: str, name: str) -> tuple[Callable[..., Any], ModuleType]:
    """The function or class, and its module. `key` is where the config names it."""
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise BadInput(f"`{key}` is `{name}`", "write it as file.py:function or module:function")
    try:
        module = _module(place)
        found = getattr(module, attribute)
    except (Exception, SystemExit) as error:
        hint = "mend the file or the name; relative paths start at the working directory"
        raise BadInput(f"`{key}`: cannot load {name}: {account(error)}", hint) from error
    if not callable(found):
        raise BadInput(f"`{key}`: {name} cannot be called", "name a function or a class")
    return found, module


def own_files(modules: Iterable[ModuleType]) -> list[Path]:
    """The files of those modules that are the user's own, and not Python's or a package's."""
    places = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = [Path(place).resolve() for place in [*places, _PACKAGE]]
    # Some packages put objects among the modules whose attributes import more.
    names = (vars(module).get("__file__") for module in modules if isinstance(module, ModuleType))
    files = {Path(name).resolve() for name in names if isinstance(name, str)}
    return sorted(
        file for file in files if file.is_file() and not any(map(file.is_relative_to, installed))
    )


def account(error: BaseException) -> str:
    """The exception, with the lines of the user's code that led to it."""
    trace = traceback.TracebackException.from_exception(error)
    ours = (_PACKAGE, importlib.__file__, "<frozen")
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(ours)]
    return "".join(trace.format()).strip()


def _module(place: str) -> ModuleType:
    """A file is run once, however often it is named or imported by its neighbours."""
    path = Path(place).resolve() if place.endswith(".py") else None
    # Last, so that a file there cannot stand in for a package that we need.
    sys.path.append(str(path.parent if path else Path.cwd()))
    if path is None:
        return importlib.import_module(place)
    usual = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if usual and usual.origin == str(path):
        return importlib.import_module(path.stem)
    name = f"arc_train_user_{bytes(path).hex()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
