"""An environment that the user wrote as a class, in the shape of TRL's `environment_factory`.

`reset` starts an episode, the optional `get_reward` scores it, and every other public method is a
tool.
"""

import inspect
from collections.abc import Callable
from typing import Any

from arc_train.envs.environment import Json, Observation
from arc_train.envs.functions import Function, Tool, as_text
from arc_train.errors import BadInput


class ClassEnv:
    def __init__(self, instance: object) -> None:
        self.instance = instance
        self.name = type(instance).__name__
        methods = _public_methods(instance)

        if "reset" not in methods:
            hint = "add `def reset(self, **row) -> str | None`, which starts an episode"
            raise BadInput(f"the class {self.name} has no `reset`", hint)
        self._reset = Function(methods.pop("reset"))
        self.required_fields = [(f"`{self.name}.reset`", name) for name in self._reset.required]

        self.has_reward = "get_reward" in methods
        self._get_reward = Function(methods.pop("get_reward")) if self.has_reward else None
        if self._get_reward and self._get_reward.required:
            cause = f"`{self.name}.get_reward` needs `{self._get_reward.required[0]}`"
            raise BadInput(cause, "it is called without arguments: keep what it needs in `reset`")

        tools = [Tool(method) for method in methods.values()]
        self._tools = {tool.name: tool for tool in tools}
        self.schemas = [tool.schema for tool in self._tools.values()]

    def reset(self, row: Json, seed: int) -> Observation:
        result = self._reset(row)
        return {"text": "" if result is None else as_text(result)}

    def call(self, name: str, arguments: Json) -> Observation:
        return self._tools[name](arguments, task=None)

    def finish(self) -> object:
        return self._get_reward({}) if self._get_reward else None


def _public_methods(instance: object) -> dict[str, Callable[..., Any]]:
    # The class is inspected, because inspecting the instance would run its properties.
    members = inspect.getmembers(type(instance), inspect.isfunction)
    return {name: getattr(instance, name) for name, _ in members if not name.startswith("_")}
