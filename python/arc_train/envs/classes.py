"""An instance of a user's class, in the shape of TRL's `environment_factory`."""

import inspect
from typing import Any

from arc_train.envs.functions import Function, Said, Tool, as_text
from arc_train.errors import BadInput


class ClassEnv:
    def __init__(self, instance: object) -> None:
        self.instance, self.name = instance, type(instance).__name__
        # From the class, as looking through the instance would run its properties.
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        methods = {name: getattr(instance, name) for name in names if not name.startswith("_")}
        if "reset" not in methods:
            hint = "add `def reset(self, **row) -> str | None`, which starts an episode"
            raise BadInput(f"the class {self.name} has no `reset`", hint)
        self._reset = Function(methods.pop("reset"))
        self._reward = Function(methods.pop("get_reward")) if "get_reward" in methods else None
        if self._reward and self._reward.required:
            cause = f"`{self.name}.get_reward` needs `{self._reward.required[0]}`"
            raise BadInput(cause, "it is called without arguments: keep what it needs in `reset`")
        self._tools = {tool.name: tool for tool in map(Tool, methods.values())}
        self.schemas = [tool.schema for tool in self._tools.values()]
        self.needs = [(f"`{self.name}.reset`", name) for name in self._reset.required]
        self.has_reward = self._reward is not None

    def reset(self, row: dict[str, Any], seed: int) -> Said:
        observation = self._reset(row)
        return {"text": "" if observation is None else as_text(observation)}

    def call(self, name: str, arguments: dict[str, Any]) -> Said:
        return self._tools[name](arguments, None)

    def finish(self) -> object:
        return self._reward({}) if self._reward else None
