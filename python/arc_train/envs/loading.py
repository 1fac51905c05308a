"""Imports the tools, reward functions and environment class that a config section names.

This happens once, in the fork server, so that every worker starts with the imports done.
"""

import hashlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from arc_train import user_code
from arc_train.envs.classes import ClassEnv
from arc_train.envs.environment import Environment, Json
from arc_train.envs.functions import Function, Tool
from arc_train.errors import BadInput


class EnvCode:
    """The user's code, checked as far as is possible without an instance of the class.

    `section` is the name of the config section, `env` holds its settings, and `tools` is
    `harness.tools`.
    """

    def __init__(self, section: str, env: Json, tools: list[str]) -> None:
        self._section = section
        self._source_hash = hashlib.sha256()

        tool_functions = [self._load("harness.tools", name) for name in tools]
        self.tools = [Tool(function, may_take_task=True) for function in tool_functions]
        self.rewards = self._load_rewards(env["rewards"])

        self.make_environment: Callable[[], Environment | None] = lambda: None
        if env["class"]:
            self.make_environment = self._class_factory(env["class"])
        elif env["url"]:
            self.make_environment = self._openenv_factory(env)

        # Stored episodes are played again when this digest of the user's source files changes.
        self.digest = self._source_hash.hexdigest()

    def _load_rewards(self, names: list[str]) -> list[Function]:
        key = f"{self._section}.rewards"
        rewards = [Function(self._load(key, name)) for name in names]

        logged_names = [reward.name for reward in rewards]
        for name in logged_names:
            if logged_names.count(name) > 1:
                raise BadInput(f"two of `{key}` are called `{name}`", "rename one")
        return rewards

    def _class_factory(self, name: str) -> Callable[[], Environment]:
        key = f"{self._section}.class"
        constructor = Function(self._load(key, name))
        if constructor.required:
            cause = f"`{key}`: {constructor.name} needs the argument `{constructor.required[0]}`"
            raise BadInput(cause, "it is called without arguments; a row's fields go to `reset`")
        return lambda: ClassEnv(constructor({}))

    def _openenv_factory(self, env: Json) -> Callable[[], Environment]:
        try:
            client = importlib.import_module("arc_train.envs.openenv_client")
        except ImportError as error:
            raise BadInput(f"OpenEnv needs a package: {error}", "pip install websockets") from error
        return lambda: client.OpenEnv(
            env["url"], self._section, env["timeout_seconds"], env["sum_rewards"]
        )

    def _load(self, key: str, name: str) -> Callable[..., Any]:
        """Imports one name, and hashes its file and the user's other files that it imports."""
        known_modules = set(sys.modules)
        loaded, module = user_code.load(key, name)

        filename = getattr(module, "__file__", None)
        if filename and Path(filename).is_file():
            self._source_hash.update(Path(filename).read_bytes())

        newly_imported = [
            other
            for other_name, other in sys.modules.items()
            if other_name not in known_modules and other is not module
        ]
        for file in user_code.own_files(newly_imported):
            self._source_hash.update(file.read_bytes())
        return loaded
