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
    earlier_segments: NotRequired[list["Masked"]]
    """Of a trace with several contexts. Each is a sample of its own."""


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


Metrics = dict[str, float]
"""A line of a stage's `metrics.jsonl`."""


class Plan(TypedDict):
    parameters: int
    backend: str
    backend_reason: str
    chat_format: str
    runtime: str
    weights_bytes: int
    episode_tokens: int
    episodes_at_once: int
    cache_bytes: int
    cache_tokens: int
    max_episodes: int
    device_bytes: int
    peaks: list[dict[str, Any]]
    time: dict[str, Any]
    tasks: list[dict[str, Any]]
    sft: dict[str, Any] | None
    """`None` while `distill` has still to write the traces."""


class Yield(TypedDict):
    traces: int
    solved: int
    episodes: int
    wrong: int
    unfinished: int
    failed: int


class Submitted(TypedDict):
    """Counts of tasks, and then of episodes and tokens. They include earlier starts."""

    tasks: int
    answered: int
    fitting: int
    decided: int
    tuned: int
    prompt_too_long: int
    unreadable: int
    episodes: int
    tokens: int
    written_tokens: int
    failed: int
    finished: bool
    """Whether more time would have changed nothing."""


class Evaluation(TypedDict):
    """Scores are `None` if no task has answers."""

    checkpoint: str
    complete: bool
    """False while some episodes could not be played."""
    score: float | None
    score_interval: list[float] | None
    pass_at_1: float | None
    pass_at_1_interval: list[float] | None
    pass_at_k: dict[str, float]
    reward: NotRequired[dict[str, float]]
    """Its `mean`, `low` and `high`, where rewards have a scale of their own."""
    tasks: int
    without_answers: int
    solved: int
    episodes: int
    episode_tokens: float
    tool_calls: float
    forced: int
    fits_but_wrong: int
    out_of_tokens: int
    out_of_calls: int
    prompt_too_long: int
    failed: int
    versus: dict[str, Any] | None
    """The paired difference from the checkpoint before it."""
    sets: list[dict[str, Any]]
    format_version: int
