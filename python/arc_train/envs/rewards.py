"""Calls reward functions on a group of episodes, with the arguments that TRL gives them."""

import math
import re
from types import SimpleNamespace
from typing import Any

from arc_train.envs import copies
from arc_train.envs.functions import Function
from arc_train.errors import BadInput

Json = dict[str, Any]

# What a reward function gets beside the row's fields. `ending` is ours, and the others are TRL's.
GIVEN = {"prompts", "completions", "completion_ids", "environments", "trainer_state"}
GIVEN |= {"log_metric", "log_extra", "ending"}

# TRL gives a text prompt no chat format, so its completion lacks the empty block that ours ask for.
EMPTY_THINKING = re.compile(r"\A(<think>)?\s*</think>\s*")


class Group:
    """`episodes` are as `envs/src/scoring.rs` describes them. `kind` is the environments' class."""

    def __init__(
        self, row: Json, episodes: list[Json], kind: type | None, state: SimpleNamespace
    ) -> None:
        self.arguments = [_arguments(row, episode, kind) for episode in episodes]
        self.state = state
        self.logged: list[Json] = [{} for _ in episodes]
        attributes = [episode["copy"]["attributes"] for episode in episodes]
        self.uncopied = {name for each in attributes for name in each if each[name] is None}

    def scores(self, functions: list[Function]) -> list[Json]:
        rewards = [self._rewards(function) for function in functions]
        names = [function.name for function in functions]
        return [
            {"functions": list(zip(names, own, strict=True)), "logged": logged}
            for own, logged in zip(zip(*rewards, strict=True), self.logged, strict=True)
        ]

    def _rewards(self, function: Function) -> list[float | None]:
        places = range(len(self.arguments))
        rewards = self._call(function, places)
        if len(rewards) == 1 < len(places):
            # It scores one episode at a time.
            rewards = [reward for at in places for reward in self._call(function, places[at:][:1])]
        if len(rewards) != len(places):
            raise _no_list(function, rewards)
        return [as_number(reward, function.name) for reward in rewards]

    def _call(self, function: Function, places: range) -> list[object]:
        def log_metric(name: str, value: object) -> None:
            for at in places:
                self.logged[at][str(name)] = as_number(value, name)

        def log_extra(name: str, values: list[object]) -> None:
            for at, value in zip(places, values, strict=False):
                self.logged[at][str(name)] = str(value)

        batch = [self.arguments[at] for at in places]
        offered: Json = {key: [each.get(key) for each in batch] for key in batch[0]}
        offered |= {"trainer_state": self.state, "log_metric": log_metric, "log_extra": log_extra}
        try:
            rewards: Any = function(offered)
        except AttributeError as error:
            if error.name not in self.uncopied:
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
            raise _no_list(function, rewards) from None


def as_number(value: Any, name: str) -> float | None:  # noqa: ANN401
    """None and NaN abstain."""
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError):
        number = math.inf
    if math.isinf(number):
        raise BadInput(f"`{name}` gave {value!r:.80}, which is no finite number", "mend it")
    return None if math.isnan(number) else number


def _arguments(row: Json, episode: Json, kind: type | None) -> Json:
    """As in TRL, a text prompt has a text completion, and a tool's list stays a list."""
    prompt = episode["prompt"]
    completion = episode["completion"] or [{"role": "assistant", "content": episode["text"]}]
    for name, text, packed in episode["copy"]["lists"]:
        for message in completion:
            if (message.get("name"), message["content"]) == (name, text):
                message["content"] = copies.unpack(packed)
    if isinstance(row.get("prompt"), str):
        said = [_with_thinking(each) for each in completion if each["role"] == "assistant"]
        prompt = prompt[-1]["content"]
        completion = EMPTY_THINKING.sub("", "\n".join(filter(None, said)))

    arguments = {"ending": episode["ending"]} | row
    arguments |= {"attempt": episode["attempt"]} if episode["attempt"] else {}
    return arguments | {
        "prompts": prompt,
        "completions": completion,
        "completion_ids": episode["completion_ids"],
        "environments": kind and copies.with_attributes(kind, episode["copy"]["attributes"]),
    }


def _with_thinking(turn: Json) -> str:
    thinking = turn.get("reasoning_content")
    block = f"<think>\n{thinking}\n</think>\n\n" if thinking else ""
    return f"{block}{turn['content']}"


def _no_list(function: Function, returned: object) -> BadInput:
    cause = f"`{function.name}` returned {returned!r:.80}"
    cause += ", and not a list with a reward for each completion"
    return BadInput(cause, "return a list, as for TRL")
