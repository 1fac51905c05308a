"""A worker's answers to the requests of `envs/src/episode.rs`, for one episode after another."""

import hashlib
import importlib
import json
import math
import random
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from arc_train import user_code
from arc_train.envs.classes import ClassEnv
from arc_train.envs.functions import Function, Said, Tool
from arc_train.errors import BadInput

Json = dict[str, Any]

# What TRL gives a reward function beside the row's fields.
GIVEN = {"prompts", "completions", "completion_ids", "environments", "trainer_state"}
GIVEN |= {"log_metric", "log_extra"}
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
            self.make = lambda: client.OpenEnv(env["url"], section, env["timeout_seconds"])
        self.digest = self._digest.hexdigest()

    def _load(self, key: str, name: str) -> Callable[..., Any]:
        found, module = user_code.load(key, name)
        if (file := getattr(module, "__file__", None)) and Path(file).is_file():
            self._digest.update(Path(file).read_bytes())
        return found


class Worker:
    def __init__(self, code: Code) -> None:
        self.code, self.tools = code, {tool.name: tool for tool in code.tools}
        self.env: Environment | None = None
        self.row: Json = {}
        self.task: object = None

    def answer(self, request: Json) -> Mapping[str, object]:
        try:
            self.env = self.env or self.code.make()
            reply: Mapping[str, object] = getattr(self, request.pop("do"))(**request)
        except BadInput as error:
            return failure(error)
        except (Exception, SystemExit) as error:
            return failure(
                BadInput(f"the environment failed: {user_code.account(error)}", "mend it")
            )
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
        self.row, self.task = row, puzzle or row
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        return self.env.reset(row, seed) if self.env else {"text": ""}

    def call(self, name: str, arguments: Json) -> Said:
        if name in self.tools:
            return self.tools[name](arguments, self.task)
        assert self.env
        return self.env.call(name, arguments)

    def reward(
        self,
        prompt: list[Json],
        completion: list[Json],
        completion_ids: list[int],
        attempt: Json | None,
        step: int,
    ) -> Json:
        """Each function gets a batch of one. As in TRL, a text prompt has a text completion."""
        env, logged = self.env, dict[str, object]()
        own = (env.name, _number(env.finish(), "get_reward")) if env and env.has_reward else None
        fields = self.row | ({"attempt": attempt} if attempt else {})
        fields |= {"prompts": prompt, "completions": completion, "completion_ids": completion_ids}
        if isinstance(self.row.get("prompt"), str):
            said = [each["content"] for each in completion if each["role"] == "assistant"]
            fields |= {
                "prompts": prompt[-1]["content"],
                "completions": "\n".join(filter(None, said)),
            }
        offered = {key: [value] for key, value in fields.items()} | {
            "environments": [env and env.instance],
            "trainer_state": SimpleNamespace(global_step=step),
            "log_metric": lambda name, value: logged.update({str(name): _number(value, name)}),
            "log_extra": lambda name, values: logged.update({str(name): str(values[0])}),
        }
        functions = [(each.name, _only(each(offered), each.name)) for each in self.code.rewards]
        return {"own": own, "functions": functions, "logged": logged}


def failure(error: BadInput) -> Json:
    cause, hint = error.args
    return {"error": [cause[-MOST_ERROR_CHARACTERS:], hint]}


def encode(reply: object) -> bytes:
    return json.dumps(reply, ensure_ascii=False).encode(errors="replace")


def _only(rewards: Any, name: str) -> float | None:  # noqa: ANN401
    try:
        (reward,) = rewards
    except (TypeError, ValueError):
        cause = (
            f"`{name}` returned {rewards!r:.80}, and not a list with a reward for each completion"
        )
        raise BadInput(cause, "return a list, as for TRL") from None
    return _number(reward, name)


def _number(value: Any, name: str) -> float | None:  # noqa: ANN401
    """None and NaN abstain."""
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError):
        number = math.inf
    if math.isinf(number):
        raise BadInput(f"`{name}` gave {value!r:.80}, which is no finite number", "mend it")
    return None if math.isnan(number) else number
