"""The Python API of arc-train. Only the names in `__all__` are public.

`Run` runs the stages of training. The other names offer arc-train's tasks, traces, loss masks,
sandbox and scoring for use in another trainer. All call the same Rust code as the command line.
"""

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
        """Imports a name on first use, since the Rust module loads libtorch and `Run` tqdm."""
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
