"""Types over the Rust module. No call holds the GIL."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, cast

from arc_train import _native
from arc_train.errors import BadInput
from arc_train.plain import Path, to_json
from arc_train.records import Grade, Grid, Masked, Outcome, Score, Task, Trace


def load_tasks(source: Path) -> list[Task]:
    """The tasks of a name such as `arc-agi-2/training`, a folder or a file."""
    return cast(list[Task], json.loads(_native.load_tasks(os.fspath(source))))


def load_traces(*paths: Path) -> list[Trace]:
    """The traces of files or folders in any known format, in ours. A warning names each record
    that is left out."""
    traces, rejected = json.loads(_native.load_traces(paths))
    for account in rejected:
        warnings.warn(account, stacklevel=2)
    if not traces:
        raise BadInput("no record is a usable trace", "`arc-train traces import` says why")
    return cast(list[Trace], traces)


def prompt(task: Task, /, **harness: str | bool) -> str:
    """The user's message that opens an episode. Keywords are the keys of `[harness]`."""
    return _native.prompt(to_json(task), to_json(harness))


def score(submission: Mapping[str, Sequence[Mapping[str, Grid]]], tasks: Iterable[Task]) -> Score:
    """The official score of `{id: [{"attempt_1": grid, "attempt_2": grid}, ...]}`."""
    return cast(Score, json.loads(_native.score(to_json(submission), [*map(to_json, tasks)])))


class Masker:
    """The chat format of a hub id or a folder. Only the model's tokenizer is needed.
    `chat_format` is `model.chat_format`."""

    def __init__(self, model: Path, chat_format: str | None = None) -> None:
        self._masker = _native.Masker(os.fspath(model), chat_format)
        for warning in self._masker.warnings():
            warnings.warn(warning, stacklevel=2)
        self.chat_template: str = self._masker.template()
        """The same format as a Jinja template, for prompts that transformers renders."""

    def mask(self, trace: Trace) -> Masked:
        """The ids of a trace in any known format, and which of them SFT trains."""
        return cast(Masked, json.loads(self._masker.mask(to_json(trace))))


class Session:
    """An interpreter whose variables last from call to call. `Sandbox.session` opens one."""

    def __init__(self, session: _native.Session) -> None:
        self._session: _native.Session | None = session

    def run(self, code: str) -> Outcome:
        """Runs a cell. Whatever the code does, a crash too, is an outcome and no exception."""
        if self._session is None:
            raise BadInput("the session is closed", "open another with `Sandbox.session`")
        return cast(Outcome, json.loads(self._session.run(code)))

    def close(self) -> None:
        """Ends its process."""
        self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sandbox:
    """Runs a model's code, confined. One serves any number of threads, and ends with its last
    reference. Keywords are the keys of `[sandbox]`. `hidden` paths stay unreadable even if they
    lie among Python's libraries."""

    def __init__(self, *, hidden: Iterable[Path] = (), **settings: Path | float) -> None:
        paths = [hidden] if isinstance(hidden, str) else list(hidden)
        self._sandbox = _native.Sandbox(to_json(settings), paths)

    def session(self, task: Task | None = None, *, seed: int = 0) -> Session:
        """An interpreter as the `python` tool has it: with the task's grids, and no answers."""
        return Session(self._sandbox.session(None if task is None else to_json(task), seed))

    def grade(self, answer: str, task: Task) -> Grade:
        """The reward of a model's final turn, whose last code block defines `transform`."""
        return cast(Grade, json.loads(self._sandbox.grade(answer, to_json(task), False)))

    def grade_program(self, program: str, task: Task) -> Grade:
        """The reward of plain Python source."""
        return cast(Grade, json.loads(self._sandbox.grade(program, to_json(task), True)))
