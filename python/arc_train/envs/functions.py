"""Calls a user's function, sync or async, with those of the arguments on offer that it takes."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NotRequired, TypedDict

from arc_train.envs.schemas import TASK, name_of, schema_of


class Said(TypedDict):
    """What an environment answers to `reset` or a call."""

    text: str
    is_error: NotRequired[bool]
    is_done: NotRequired[bool]
    # The result itself if it is a list, which reward functions get as it is.
    listed: NotRequired[list[object]]


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, name_of(function)
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = {each.name for each in named}
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)

    def __call__(self, offered: Mapping[str, object]) -> object:
        taken = {k: v for k, v in offered.items() if self.takes_any or k in self.names}
        return finished(self.function(**taken))


class Tool:
    """With `takes_task`, a keyword-only parameter `task` is ours to fill, and not the model's."""

    def __init__(self, function: Callable[..., Any], *, takes_task: bool = False) -> None:
        task = inspect.signature(function).parameters.get(TASK) if takes_task else None
        self.function, self.name = function, name_of(function)
        self.takes_task = task is not None and task.kind == task.KEYWORD_ONLY
        self.schema = schema_of(function, without_task=self.takes_task)

    def __call__(self, arguments: dict[str, Any], task: object) -> Said:
        """An exception is the model's to read, in the words that TRL has for it."""
        try:
            result = finished(
                self.function(**arguments | ({TASK: task} if self.takes_task else {}))
            )
        except Exception as error:
            return {"text": str({"error": str(error)}), "is_error": True}
        said: Said = {"text": as_text(result)}
        if isinstance(result, list):
            said["listed"] = result
        return said


def as_text(result: object) -> str:
    """TRL also takes a list of content blocks."""
    if isinstance(result, list) and result and all(_is_block(each) for each in result):
        if any(block["type"] != "text" for block in result):
            raise TypeError("it returned a picture, and models are given only text")
        return "".join(block["text"] for block in result)
    return str(result)


def finished(result: object) -> object:
    async def wait(pending: Awaitable[object]) -> object:
        return await pending

    return _loop().run_until_complete(wait(result)) if inspect.isawaitable(result) else result


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the worker's life, as clients are tied to the loop that they were first used in."""
    return asyncio.new_event_loop()


def _is_block(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.get("type") in ("text", "image")
        and value["type"] in value
    )
