"""Wrappers that call a user's functions and tools, whether they are sync or async."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from inspect import Parameter
from typing import Any

from arc_train.envs.environment import Json, Observation
from arc_train.envs.schemas import TASK_PARAMETER, name_of, schema_of


class Function:
    """A function that is passed only the keyword arguments that its signature accepts."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = name_of(function)

        self.accepted: set[str] = set()
        self.required: list[str] = []
        self.accepts_any_keyword = False
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind == Parameter.VAR_KEYWORD:
                self.accepts_any_keyword = True
            elif parameter.kind != Parameter.VAR_POSITIONAL:
                self.accepted.add(parameter.name)
                if parameter.default is Parameter.empty:
                    self.required.append(parameter.name)

    def __call__(self, available: Mapping[str, object]) -> object:
        arguments = {
            name: value
            for name, value in available.items()
            if self.accepts_any_keyword or name in self.accepted
        }
        return _await_if_needed(self.function(**arguments))


class Tool:
    """A function that the model can call.

    With `may_take_task`, a keyword-only parameter `task` is hidden from the model, and receives the
    episode's task.
    """

    def __init__(self, function: Callable[..., Any], *, may_take_task: bool = False) -> None:
        self.function = function
        self.name = name_of(function)
        self.takes_task = may_take_task and _has_task_parameter(function)
        self.schema = schema_of(function, without_task=self.takes_task)

    def __call__(self, arguments: Json, task: object) -> Observation:
        """If the tool raises an exception, the model reads it in the form that TRL gives it."""
        if self.takes_task:
            arguments = arguments | {TASK_PARAMETER: task}
        try:
            result = _await_if_needed(self.function(**arguments))
        except Exception as error:
            return {"text": str({"error": str(error)}), "is_error": True}

        observation: Observation = {"text": as_text(result)}
        if isinstance(result, list):
            observation["list_result"] = result
        return observation


def as_text(result: object) -> str:
    """The text that the model reads. As in TRL, a result may be a list of content blocks."""
    if isinstance(result, list) and result and all(_is_content_block(item) for item in result):
        if any(block["type"] != "text" for block in result):
            raise TypeError("it returned a picture, and models are given only text")
        return "".join(block["text"] for block in result)
    return str(result)


def _is_content_block(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.get("type") in ("text", "image")
        and value["type"] in value
    )


def _has_task_parameter(function: Callable[..., Any]) -> bool:
    parameter = inspect.signature(function).parameters.get(TASK_PARAMETER)
    return parameter is not None and parameter.kind == Parameter.KEYWORD_ONLY


def _await_if_needed(result: object) -> object:
    async def wait(pending: Awaitable[object]) -> object:
        return await pending

    if inspect.isawaitable(result):
        return _event_loop().run_until_complete(wait(result))
    return result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """A worker keeps one loop, because async clients are tied to the loop of their first use."""
    return asyncio.new_event_loop()
