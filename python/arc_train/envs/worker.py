"""A worker's answers to the requests of `envs/src/episode.rs`, for one episode after another."""

import hashlib
import importlib
import json
import random
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from arc_train import user_code
from arc_train.envs import copies
from arc_train.envs.classes import ClassEnv
from arc_train.envs.functions import Function, Said, Tool
from arc_train.envs.rewards import GIVEN, Group, as_number
from arc_train.errors import BadInput

Json = dict[str, Any]

# These come from a mistake in the code. Any other exception may be an outage, and pass.
MISTAKES = (
    *(LookupError, ValueError, TypeError, AttributeError, ArithmeticError, AssertionError),
    *(NameError, ImportError, SyntaxError, RecursionError, NotImplementedError, StopIteration),
    *(FileNotFoundError, SystemExit),
)
# A fork server's message has to hold it.
MOST_ERROR_CHARACTERS = 8000


class Environment(Protocol):
    name: str
    has_reward: bool
    schemas: list[Json]
    needs: list[tuple[str, str]]

    @property
    def instance(self) -> object: ...
    def reset(self, row: Json, seed: int) -> Said: ...
    def call(self, name: str, arguments: Json) -> Said: ...
    def finish(self) -> object:
        """Ends the episode, and returns the environment's own reward."""


class Code:
    """What a section of the config names, imported, and checked as far as needs no instance."""

    def __init__(self, section: str, env: Json, tools: list[str]) -> None:
        self._digest = hashlib.sha256()
        found = [self._load("harness.tools", name) for name in tools]
        self.tools = [Tool(function, takes_task=True) for function in found]
        self.rewards = [Function(self._load(f"{section}.rewards", name)) for name in env["rewards"]]
        names = [function.name for function in self.rewards]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise BadInput(f"two of `{section}.rewards` are called `{twice}`", "rename one")
        self.make: Callable[[], Environment | None] = lambda: None
        if env["class"]:
            factory = Function(self._load(f"{section}.class", env["class"]))
            if factory.required:
                cause = (
                    f"`{section}.class`: {factory.name} needs the argument `{factory.required[0]}`"
                )
                raise BadInput(cause, "it is called without any; a row's fields go to `reset`")
            self.make = lambda: ClassEnv(factory({}))
        elif env["url"]:
            try:
                client = importlib.import_module("arc_train.envs.openenv_client")
            except ImportError as error:
                raise BadInput(
                    f"OpenEnv needs a package: {error}", "pip install websockets"
                ) from error
            sums = env["sum_rewards"]
            self.make = lambda: client.OpenEnv(env["url"], section, env["timeout_seconds"], sums)
        self.digest = self._digest.hexdigest()

    def _load(self, key: str, name: str) -> Callable[..., Any]:
        known = set(sys.modules)
        found, module = user_code.load(key, name)
        if (file := getattr(module, "__file__", None)) and Path(file).is_file():
            self._digest.update(Path(file).read_bytes())
        new = [each for key, each in sys.modules.items() if key not in known and each is not module]
        for imported in user_code.own_files(new):
            self._digest.update(imported.read_bytes())
        return found


class Worker:
    def __init__(self, code: Code) -> None:
        self.code, self.tools = code, {tool.name: tool for tool in code.tools}
        self.env: Environment | None = None
        self.task: object = None
        # Of this episode's results that were lists: the tool, the text, and a copy of the list.
        self.lists: list[tuple[str, str, str]] = []

    def answer(self, request: Json) -> Mapping[str, object]:
        try:
            self.env = self.env or self.code.make()
            reply: Mapping[str, object] = getattr(self, request.pop("do"))(**request)
        except BadInput as error:
            return failure(error) | {"may_pass": isinstance(error.__cause__, OSError)}
        except (Exception, SystemExit) as error:
            cause = f"the environment failed: {user_code.account(error)}"
            may_pass = not isinstance(error, MISTAKES)
            return failure(BadInput(cause, "mend it")) | {"may_pass": may_pass}
        return reply

    def describe(self) -> Json:
        env, rewards = self.env, self.code.rewards
        needs = [(f"`{f.name}`", name) for f in rewards for name in f.required if name not in GIVEN]
        return {
            "tools": [tool.schema for tool in self.code.tools] + (env.schemas if env else []),
            "needs": needs + (env.needs if env else []),
            "has_reward": bool(env and env.has_reward),
            "digest": self.code.digest,
        }

    def reset(self, row: Json, puzzle: Json | None, seed: int) -> Said:
        self.task = puzzle or row
        self.lists = []
        _seed(seed)
        return self.env.reset(row, seed) if self.env else {"text": ""}

    def call(self, name: str, arguments: Json) -> Said:
        if name in self.tools:
            said = self.tools[name](arguments, self.task)
        else:
            assert self.env
            said = self.env.call(name, arguments)
        if (listed := said.pop("listed", None)) is not None and (packed := copies.pack(listed)):
            self.lists.append((name, said["text"], packed))
        return said

    def finish(self) -> Json:
        env = self.env
        own = (env.name, as_number(env.finish(), "get_reward")) if env and env.has_reward else None
        instance = env.instance if env and self.code.rewards else None
        attributes = {} if instance is None else copies.pack_attributes(instance)
        return {"own": own, "copy": {"attributes": attributes, "lists": self.lists}}

    def score(self, row: Json, episodes: list[Json], seed: int, step: int, max_steps: int) -> Json:
        """Any worker can score any group, whichever played its episodes."""
        instance = self.env.instance if self.env else None
        state = SimpleNamespace(global_step=step, max_steps=max_steps)
        _seed(seed)
        group = Group(row, episodes, None if instance is None else type(instance), state)
        return {"episodes": group.scores(self.code.rewards)}


def _seed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def failure(error: BadInput) -> Json:
    cause, hint = error.args
    return {"error": [cause[-MOST_ERROR_CHARACTERS:], hint]}


def encode(reply: object) -> bytes:
    return json.dumps(reply, ensure_ascii=False).encode(errors="replace")
