"""Loads the reward function that `rl.shaping.function` names. It is the user's own code, and runs
in the trainer's process."""

import importlib
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from arc_train.errors import BadInput

KEY = "`rl.shaping.function`"


def load(name: str) -> Callable[[str], float]:
    """The function, as one of an episode's JSON."""
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise BadInput(f"{KEY} is `{name}`", "write it as file.py:function or module:function")
    try:
        function = getattr(_module(place), attribute)
    except (Exception, SystemExit) as error:
        hint = "mend the file or the name; relative paths start at the working directory"
        raise BadInput(f"{KEY}: cannot load {name}: {_account(error)}", hint) from error

    def shape(episode: str) -> float:
        try:
            return float(function(json.loads(episode)))
        except (Exception, SystemExit) as error:
            hint = "it takes an episode, and must return a number from 0 to 1"
            raise BadInput(f"{KEY}: {name} failed: {_account(error)}", hint) from error

    return shape


def _module(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    # Last, so that a file there cannot stand in for a package that we need.
    sys.path.append(str(Path(place).resolve().parent if is_file else Path.cwd()))
    spec = importlib.util.spec_from_file_location("arc_train_reward", place) if is_file else None
    if spec is None or spec.loader is None:
        return importlib.import_module(place)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _account(error: BaseException) -> str:
    """The exception, with the lines of the user's code that led to it."""
    account = traceback.TracebackException.from_exception(error)
    ours = (__file__, importlib.__file__, "<frozen")
    account.stack[:] = [frame for frame in account.stack if not frame.filename.startswith(ours)]
    return "".join(account.format()).strip()
