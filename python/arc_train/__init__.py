"""arc-train's tasks, traces, masks, sandbox and scores, for use in other trainers. They are the
Rust code that the `arc-train` command runs. Only the names below are public."""

import importlib
from typing import TYPE_CHECKING

from arc_train import libtorch
from arc_train.errors import BadInput
from arc_train.records import Grade, Grid, Masked, Outcome, Pair, Score, Span, Task, Trace

if TYPE_CHECKING:
    from arc_train.api import Masker, Sandbox, Session, load_tasks, load_traces, prompt, score
else:

    def __getattr__(name: str) -> object:
        """The Rust module needs libtorch, so it is loaded only for the first name that uses it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        libtorch.load_cpu()
        return getattr(importlib.import_module("arc_train.api"), name)


__all__ = [
    "BadInput",
    "Grade",
    "Grid",
    "Masked",
    "Masker",
    "Outcome",
    "Pair",
    "Sandbox",
    "Score",
    "Session",
    "Span",
    "Task",
    "Trace",
    "load_tasks",
    "load_traces",
    "prompt",
    "score",
]
