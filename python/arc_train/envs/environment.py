"""What a worker needs of an environment. `ClassEnv` and `OpenEnv` are the two implementations."""

from typing import Any, NotRequired, Protocol, TypedDict

Json = dict[str, Any]


class Observation(TypedDict):
    """An environment's answer to `reset` or to a tool call."""

    # What the model reads.
    text: str
    is_error: NotRequired[bool]
    is_done: NotRequired[bool]
    # The tool's own result if it is a list. As in TRL, reward functions get it in place of `text`.
    list_result: NotRequired[list[object]]


class Environment(Protocol):
    # The name under which the environment's own reward is logged.
    name: str
    has_reward: bool
    # The JSON schemas of the environment's tools.
    schemas: list[Json]
    # The fields that every row must have, as pairs of the function that needs one and the field.
    required_fields: list[tuple[str, str]]

    @property
    def instance(self) -> object:
        """The user's object, of which reward functions get a copy. None if there is no object."""

    def reset(self, row: Json, seed: int) -> Observation: ...

    def call(self, name: str, arguments: Json) -> Observation: ...

    def finish(self) -> object:
        """Ends the episode, and returns the environment's own reward."""
