"""Types of the API's data, which are plain dictionaries with the keys of the commands' JSON."""

from typing import Any, NotRequired, TypedDict

Grid = list[list[int]]
Trace = dict[str, Any]
"""An OpenAI chat record: `messages`, perhaps `tools`, and metadata such as `task_id`."""


class Pair(TypedDict):
    """An input grid and its output grid."""

    input: Grid
    output: NotRequired[Grid]
    """Absent if a test pair's output is withheld."""


class Task(TypedDict):
    """An ARC puzzle: example pairs, and test pairs to solve."""

    id: str
    train: list[Pair]
    test: list[Pair]


class Span(TypedDict):
    """A run of tokens with one role, such as `thinking`. `end` is exclusive."""

    role: str
    start: int
    end: int


class Masked(TypedDict):
    """A tokenized trace with its loss mask."""

    input_ids: list[int]
    trained: list[int]
    """1 for each token that is a target of the loss, and otherwise 0. The list is not shifted."""
    spans: list[Span]
    earlier_segments: NotRequired[list["Masked"]]
    """The earlier contexts of a trace that has several. Each is a separate training sample."""


class Outcome(TypedDict):
    """The result of running code in a sandbox session."""

    printed: str
    error: str | None
    """A traceback, or a description of a crash or a timeout."""
    variables_lost: bool
    """Whether the interpreter has ended, so that the next call starts without its variables."""


class Grade(TypedDict):
    """The result of running a model's program on a puzzle."""

    reward: float
    """The share of the test outputs that are exactly right."""
    train_fit: bool
    """Whether the program reproduces every example pair."""
    error: str | None
    predictions: list[Grid | None]


class Score(TypedDict):
    """The official ARC score of a submission."""

    score: float
    score_interval: list[float]
    tasks: int
    solved: int
    missing: list[str]
    """The ids of tasks that the submission lacks. They score 0."""
    unknown: list[str]
    """The ids in the submission that match no task."""
    miscounted: list[str]
    """The ids of tasks whose number of entries differs from their number of test inputs."""
    flaws: list[str]
    """A message for each attempt that is not a valid grid. Such attempts count as wrong."""


Metrics = dict[str, float]
"""A line of a stage's `metrics.jsonl`."""


class Plan(TypedDict):
    """The token lengths, memory and time that a config is expected to need."""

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
    gpus: dict[str, int]
    time: dict[str, Any]
    sandboxes: dict[str, Any] | None
    """`None` if RL's episodes run no code."""
    simulated_rl: dict[str, Any] | None
    """`None` except from the command's `--simulate`."""
    tasks: list[dict[str, Any]]
    sft: dict[str, Any] | None
    """`None` if `distill` has not yet written the traces."""


class Yield(TypedDict):
    """What distillation has produced, including earlier invocations."""

    traces: int
    solved: int
    """The number of tasks that have a trace."""
    episodes: int
    wrong: int
    unfinished: int
    """The number of episodes that did not fit their budget."""
    failed: int
    """The number of episodes lost to an error that was not the model's. A rerun plays them."""


class Submitted(TypedDict):
    """Counts of a submission's tasks, episodes and tokens, including earlier invocations."""

    tasks: int
    answered: int
    """The number of tasks with a grid for each test input."""
    fitting: int
    """The number of tasks answered by a program that fits the example pairs."""
    decided: int
    """The number of tasks on which `submit.agreement` such programs agree."""
    tuned: int
    """The number of tasks for which test-time training changed the adapter."""
    prompt_too_long: int
    unreadable: int
    episodes: int
    tokens: int
    written_tokens: int
    failed: int
    finished: bool
    """Whether more time would have changed nothing."""


class Evaluation(TypedDict):
    """The scores of one checkpoint. They are `None` if no task has test outputs."""

    checkpoint: str
    complete: bool
    """False while some episodes could not be played."""
    score: float | None
    score_interval: list[float] | None
    pass_at_1: float | None
    pass_at_1_interval: list[float] | None
    pass_at_k: dict[str, float]
    reward: NotRequired[dict[str, float]]
    """The reward's `mean` and its interval, `low` to `high`, if rewards have their own scale."""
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
    """The paired difference from the previous checkpoint in the list."""
    sets: list[dict[str, Any]]
    format_version: int
