"""The data of the API: plain dictionaries, with the keys that the commands print as JSON."""

from typing import Any, NotRequired, TypedDict

Grid = list[list[int]]
Trace = dict[str, Any]
"""An OpenAI chat record: `messages`, perhaps `tools`, and metadata such as `task_id`."""


class Pair(TypedDict):
    input: Grid
    output: NotRequired[Grid]
    """Missing where a test's answer is withheld."""


class Task(TypedDict):
    id: str
    train: list[Pair]
    test: list[Pair]


class Span(TypedDict):
    role: str
    start: int
    end: int


class Masked(TypedDict):
    input_ids: list[int]
    trained: list[int]
    """1 for each token that is a target of the loss, and else 0. It is not shifted."""
    spans: list[Span]


class Outcome(TypedDict):
    printed: str
    error: str | None
    """A traceback, or an account of a crash or a timeout."""
    variables_lost: bool


class Grade(TypedDict):
    reward: float
    """The share of the test outputs that are exactly right."""
    train_fit: bool
    error: str | None
    predictions: list[Grid | None]


class Score(TypedDict):
    score: float
    score_interval: list[float]
    tasks: int
    solved: int
    missing: list[str]
    """Tasks that the submission lacks. They count 0."""
    unknown: list[str]
    """Its ids that are no task's."""
    miscounted: list[str]
    """Tasks for which it has another number of entries than they have test inputs."""
    flaws: list[str]
    """Attempts that are no grids. They count as wrong."""
