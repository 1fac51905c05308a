"""arc-train's stages, and its tasks, traces, masks, sandbox and scores for use in other trainers.
They are the Rust code that the `arc-train` command runs. Only the names below are public."""

import importlib
from typing import TYPE_CHECKING

from arc_train import libtorch
from arc_train.errors import BadInput
from arc_train.records import (
    Evaluation,
    Grade,
    Grid,
    Masked,
    Metrics,
    Outcome,
    Pair,
    Plan,
    Score,
    Span,
    Submitted,
    Task,
    Trace,
    Yield,
)

if TYPE_CHECKING:
    from arc_train.api import Masker, Sandbox, Session, load_tasks, load_traces, prompt, score
    from arc_train.run import Run
else:

    def __getattr__(name: str) -> object:
        """The Rust module needs libtorch, and `Run` tqdm. Each is loaded when it is first used."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "Run":
            return importlib.import_module("arc_train.run").Run
        libtorch.load_cpu()
        return getattr(importlib.import_module("arc_train.api"), name)


__all__ = [
    "BadInput",
    "Evaluation",
    "Grade",
    "Grid",
    "Masked",
    "Masker",
    "Metrics",
    "Outcome",
    "Pair",
    "Plan",
    "Run",
    "Sandbox",
    "Score",
    "Session",
    "Span",
    "Submitted",
    "Task",
    "Trace",
    "Yield",
    "load_tasks",
    "load_traces",
    "prompt",
    "score",
]
