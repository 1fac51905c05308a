"""Tasks, traces, loss masks, the sandbox and scoring, for use in another trainer.

These are typed wrappers around the Rust module, which takes and returns JSON text. No call holds
the GIL.
"""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, cast

from arc_train import _native
from arc_train.arguments import StrPath, to_json
from arc_train.errors import BadInput
from arc_train.records import Grade, Grid, Masked, Outcome, Score, Task, Trace


def load_tasks(source: StrPath) -> list[Task]:
    """Loads the tasks of a dataset name such as `arc-agi-2/training`, a folder or a file."""
    return cast(list[Task], json.loads(_native.load_tasks(os.fspath(source))))


def load_traces(*paths: StrPath) -> list[Trace]:
    """Loads traces from files or folders in any known format, and converts them to ours.

    A warning names each record that is left out.
    """
    traces, rejected = json.loads(_native.load_traces(paths))
    for reason in rejected:
        warnings.warn(reason, stacklevel=2)
    if not traces:
        raise BadInput("no record is a usable trace", "`arc-train traces import` says why")
    return cast(list[Trace], traces)


def prompt(task: Task, /, **harness: str | bool) -> str:
    """The built-in prompt for a puzzle. The keywords are keys of the config's `[harness]`."""
    return _native.prompt(to_json(task), to_json(harness))


def score(submission: Mapping[str, Sequence[Mapping[str, Grid]]], tasks: Iterable[Task]) -> Score:
    """The official score of `{id: [{"attempt_1": grid, "attempt_2": grid}, ...]}`."""
    submission_json = to_json(submission)
    tasks_json = [to_json(task) for task in tasks]
    return cast(Score, json.loads(_native.score(submission_json, tasks_json)))


class Masker:
    """Tokenizes traces and computes their loss masks, in a model's chat format.

    `model` is a hub id or a folder. Only its tokenizer is loaded, and none of its weights.
    `chat_format` forces a format, as the config's `model.chat_format` does.
    """

    def __init__(self, model: StrPath, chat_format: str | None = None) -> None:
        self._masker = _native.Masker(os.fspath(model), chat_format)
        for warning in self._masker.warnings():
            warnings.warn(warning, stacklevel=2)
        self.chat_template: str = self._masker.template()
        """The same format as a Jinja template, for prompts that transformers renders."""

    def mask(self, trace: Trace) -> Masked:
        """The token ids of a trace in any known format, and which of them SFT trains on."""
        return cast(Masked, json.loads(self._masker.mask(to_json(trace))))


class Session:
    """An interpreter whose variables last from call to call. `Sandbox.session` opens one."""

    def __init__(self, session: _native.Session) -> None:
        self._session: _native.Session | None = session

    def run(self, code: str) -> Outcome:
        """Runs the code. An error or a crash in it is returned under `error`, and not raised."""
        if self._session is None:
            raise BadInput("the session is closed", "open another with `Sandbox.session`")
        return cast(Outcome, json.loads(self._session.run(code)))

    def close(self) -> None:
        """Ends the interpreter's process."""
        self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sandbox:
    """Runs a model's code in confined processes.

    Any number of threads can share one sandbox. It shuts down when its last reference is dropped.
    The keywords are keys of the config's `[sandbox]`. Paths in `hidden` stay unreadable even if
    they lie among Python's libraries.
    """

    def __init__(self, *, hidden: Iterable[StrPath] = (), **settings: StrPath | float) -> None:
        paths = [hidden] if isinstance(hidden, str) else list(hidden)
        self._sandbox = _native.Sandbox(to_json(settings), paths)

    def session(self, task: Task | None = None, *, seed: int = 0) -> Session:
        """Opens an interpreter like the `python` tool's: the task's grids, but no test outputs."""
        task_json = None if task is None else to_json(task)
        return Session(self._sandbox.session(task_json, seed))

    def grade(self, answer: str, task: Task) -> Grade:
        """Grades a model's final turn, whose last code block defines `transform`."""
        return self._grade(answer, task, is_program=False)

    def grade_program(self, program: str, task: Task) -> Grade:
        """Grades plain Python source that defines `transform`."""
        return self._grade(program, task, is_program=True)

    def _grade(self, text: str, task: Task, *, is_program: bool) -> Grade:
        return cast(Grade, json.loads(self._sandbox.grade(text, to_json(task), is_program)))
