"""Imports the functions and classes that a config names as `file.py:name` or `module:name`, and
describes the exceptions that they raise."""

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

_PACKAGE_FOLDER = str(Path(__file__).parent)


def load(key: str, name: str) -> tuple[Callable[..., Any], ModuleType]:
    """Returns the function or class called `name`, and its module. `key` is the config key that
    holds the name, for error messages."""
    location, _, attribute = name.rpartition(":")
    if not location or not attribute:
        raise BadInput(f"`{key}` is `{name}`", "write it as file.py:function or module:function")

    try:
        module = _import(location)
        loaded = getattr(module, attribute)
    except (Exception, SystemExit) as error:
        hint = "mend the file or the name; relative paths start at the working directory"
        raise BadInput(f"`{key}`: cannot load {name}: {account(error)}", hint) from error

    if not callable(loaded):
        raise BadInput(f"`{key}`: {name} cannot be called", "name a function or a class")
    return loaded, module


def own_files(modules: Iterable[ModuleType]) -> list[Path]:
    """The sorted source files of `modules` that the user wrote. Files of the standard library and
    of installed packages are left out."""
    library_folders = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        _PACKAGE_FOLDER,
    ]
    libraries = [Path(folder).resolve() for folder in library_folders]

    files = set()
    for module in modules:
        # Some packages put lazy objects in `sys.modules`, on which `getattr` would import more.
        filename = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(filename, str):
            continue
        file = Path(filename).resolve()
        if file.is_file() and not any(file.is_relative_to(library) for library in libraries):
            files.add(file)
    return sorted(files)


def account(error: BaseException) -> str:
    """The exception's traceback, without the frames of arc-train and of the import system."""
    trace = traceback.TracebackException.from_exception(error)
    internal = (_PACKAGE_FOLDER, importlib.__file__, "<frozen")
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(internal)]
    return "".join(trace.format()).strip()


def _import(location: str) -> ModuleType:
    """Imports a file or a module. The user's folder goes last on `sys.path`, so that a file in it
    cannot shadow a package that arc-train needs."""
    if location.endswith(".py"):
        path = Path(location).resolve()
        sys.path.append(str(path.parent))
        return _import_file(path)

    sys.path.append(str(Path.cwd()))
    return importlib.import_module(location)


def _import_file(path: Path) -> ModuleType:
    """Runs the file only once, however often the config names it or other files import it."""
    # If `import stem` finds this very file, that name is used, as other files would use it too.
    ordinary_spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if ordinary_spec and ordinary_spec.origin == str(path):
        return importlib.import_module(path.stem)

    unique_name = f"arc_train_user_{bytes(path).hex()}"
    if unique_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(unique_name, path)
        assert spec and spec.loader
        sys.modules[unique_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[unique_name])
        except BaseException:
            # A later attempt must run the file again, and not find a half-run module.
            del sys.modules[unique_name]
            raise
    return sys.modules[unique_name]
