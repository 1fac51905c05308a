"""Calls reward functions on a group of episodes, with the arguments that TRL gives them."""

import math
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from arc_train.envs import copies
from arc_train.envs.environment import Json
from arc_train.envs.functions import Function
from arc_train.errors import BadInput

# What a reward function can take beside the row's fields. All but `ending` are TRL's.
BUILT_IN_ARGUMENTS = {
    "prompts",
    "completions",
    "completion_ids",
    "environments",
    "trainer_state",
    "log_metric",
    "log_extra",
    "ending",
}

# Our chat formats make a completion open with a thinking block, even an empty one. TRL applies no
# chat format to a text prompt, so its reward functions do not expect the empty block.
EMPTY_THINKING = re.compile(r"\A(<think>)?\s*</think>\s*")


class ListResult(NamedTuple):
    """A tool's result that was a list. The model read `text`, and reward functions get the list."""

    tool_name: str
    text: str
    packed_list: str


class Group:
    """The episodes of one row, each as `envs/src/scoring.rs` describes it."""

    def __init__(
        self,
        row: Json,
        episodes: list[Json],
        env_class: type | None,
        trainer_state: SimpleNamespace,
    ) -> None:
        self.trainer_state = trainer_state
        self.episode_arguments = [_arguments_of(row, episode, env_class) for episode in episodes]
        # For each episode, what the functions have passed to `log_metric` and `log_extra`.
        self.logged: list[Json] = [{} for _ in episodes]
        self.uncopied_attributes = {
            name
            for episode in episodes
            for name, packed in episode["copy"]["attributes"].items()
            if packed is None
        }

    def scores(self, functions: list[Function]) -> list[Json]:
        """For each episode, every function's name and reward, and what the functions logged."""
        scores: list[Json] = [{"functions": [], "logged": logged} for logged in self.logged]
        for function in functions:
            for score, reward in zip(scores, self._rewards(function), strict=True):
                score["functions"].append((function.name, reward))
        return scores

    def _rewards(self, function: Function) -> list[float | None]:
        """One reward for each episode."""
        group_size = len(self.episode_arguments)
        rewards = self._call(function, range(group_size))

        # A function that returns one reward for a whole group scores only one episode at a time.
        if len(rewards) == 1 and group_size > 1:
            rewards = []
            for index in range(group_size):
                rewards += self._call(function, [index])

        if len(rewards) != group_size:
            raise _wrong_shape_error(function, rewards)
        return [as_reward(reward, function.name) for reward in rewards]

    def _call(self, function: Function, indices: Sequence[int]) -> list[object]:
        """Calls the function on the episodes at `indices`, as one batch."""
        try:
            rewards: Any = function(self._batch_arguments(indices))
        except AttributeError as error:
            if error.name not in self.uncopied_attributes:
                raise
            cause = (
                f"`{function.name}` reads the environment's `{error.name}`, which is too large to "
                "copy or cannot be pickled"
            )
            hint = "use it in `get_reward`, or keep what the reward needs in a plain attribute"
            raise BadInput(cause, hint) from error

        try:
            return list(rewards)
        except TypeError:
            raise _wrong_shape_error(function, rewards) from None

    def _batch_arguments(self, indices: Sequence[int]) -> Json:
        """As in TRL, each argument is a list with one entry for each episode of the batch."""

        def log_metric(name: str, value: object) -> None:
            for index in indices:
                self.logged[index][str(name)] = as_reward(value, name)

        def log_extra(name: str, values: list[object]) -> None:
            for index, value in zip(indices, values, strict=False):
                self.logged[index][str(name)] = str(value)

        batch = [self.episode_arguments[index] for index in indices]
        columns: Json = {key: [episode.get(key) for episode in batch] for key in batch[0]}
        return columns | {
            "trainer_state": self.trainer_state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }


def as_reward(value: Any, source_name: str) -> float | None:  # noqa: ANN401
    """A finite number, or None if the source abstains by giving None or NaN."""
    if value is None:
        return None

    try:
        number = float(value)
    except (TypeError, ValueError):
        number = None
    if number is None or math.isinf(number):
        cause = f"`{source_name}` gave {value!r:.80}, which is no finite number"
        raise BadInput(cause, "give a finite number, or None to abstain")
    return None if math.isnan(number) else number


def _arguments_of(row: Json, episode: Json, env_class: type | None) -> Json:
    """One episode's entry in each argument. A row's own field `ending` wins over ours."""
    prompt = episode["prompt"]
    messages = episode["completion"] or [{"role": "assistant", "content": episode["text"]}]
    _restore_lists(messages, [ListResult(*result) for result in episode["copy"]["lists"]])

    # As in TRL, a row whose prompt is text gets its completion as text too.
    completion: object = messages
    if isinstance(row.get("prompt"), str):
        prompt = prompt[-1]["content"]
        completion = _completion_text(messages)

    environment = None
    if env_class is not None:
        environment = copies.rebuild_instance(env_class, episode["copy"]["attributes"])

    arguments = {"ending": episode["ending"]} | row
    if episode["attempt"]:
        arguments["attempt"] = episode["attempt"]
    return arguments | {
        "prompts": prompt,
        "completions": completion,
        "completion_ids": episode["completion_ids"],
        "environments": environment,
    }


def _restore_lists(messages: list[Json], results: list[ListResult]) -> None:
    """As in TRL, a tool's result that was a list stays a list in the completion."""
    for result in results:
        for message in messages:
            if message.get("name") == result.tool_name and message["content"] == result.text:
                message["content"] = copies.unpack(result.packed_list)


def _completion_text(messages: list[Json]) -> str:
    turns = [_turn_text(message) for message in messages if message["role"] == "assistant"]
    text = "\n".join(turn for turn in turns if turn)
    return EMPTY_THINKING.sub("", text)


def _turn_text(turn: Json) -> str:
    thinking = turn.get("reasoning_content")
    thinking_block = f"<think>\n{thinking}\n</think>\n\n" if thinking else ""
    return f"{thinking_block}{turn['content']}"


def _wrong_shape_error(function: Function, returned: object) -> BadInput:
    cause = (
        f"`{function.name}` returned {returned!r:.80}, and not a list with a reward for each "
        "completion"
    )
    return BadInput(cause, "return a list, as for TRL")
