"""An environment worker, which plays one episode after another.

`envs/src/episode.rs`, `loaded.rs` and `scoring.rs` send the requests. A request's key `do` names
a method of `EnvWorker`, and its other keys are that method's arguments.
"""

import random
import sys
from collections.abc import Mapping
from types import SimpleNamespace

from arc_train import user_code
from arc_train.envs import copies
from arc_train.envs.environment import Environment, Json, Observation
from arc_train.envs.loading import EnvCode
from arc_train.envs.rewards import BUILT_IN_ARGUMENTS, Group, ListResult, as_reward
from arc_train.errors import BadInput

# Exceptions that point to a bug in the user's code. Any other exception may come from an outage,
# such as that of an LLM judge, and so is retried for longer.
BUG_EXCEPTIONS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    FileNotFoundError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    RecursionError,
    StopIteration,
    SyntaxError,
    SystemExit,
    TypeError,
    ValueError,
)
# An import error is sent as the fork server's greeting, and must fit in one of its messages.
MAX_ERROR_CHARACTERS = 8000


class EnvWorker:
    def __init__(self, code: EnvCode) -> None:
        self.code = code
        self.harness_tools = {tool.name: tool for tool in code.tools}
        # Made for the first request, and then reused. It stays None without a class or a server.
        self.env: Environment | None = None

        # The state of the current episode.
        self.task: object = None
        self.list_results: list[ListResult] = []

    def answer(self, request: Json) -> Mapping[str, object]:
        try:
            self.env = self.env or self.code.make_environment()
            method = getattr(self, request.pop("do"))
            reply: Mapping[str, object] = method(**request)
        except BadInput as error:
            return error_reply(error, may_be_outage=isinstance(error.__cause__, OSError))
        except (Exception, SystemExit) as error:
            cause = f"the environment failed: {user_code.account(error)}"
            failure = BadInput(cause, "fix the error that the traceback shows")
            return error_reply(failure, may_be_outage=not isinstance(error, BUG_EXCEPTIONS))
        return reply

    def describe(self) -> Json:
        """What Rust checks before any episode is played."""
        schemas = [tool.schema for tool in self.code.tools]
        required_fields = [
            (f"`{reward.name}`", parameter)
            for reward in self.code.rewards
            for parameter in reward.required
            if parameter not in BUILT_IN_ARGUMENTS
        ]
        if self.env:
            schemas += self.env.schemas
            required_fields += self.env.required_fields

        return {
            "tools": schemas,
            "needs": required_fields,
            "has_reward": bool(self.env and self.env.has_reward),
            "digest": self.code.digest,
        }

    def reset(self, row: Json, puzzle: Json | None, seed: int) -> Observation:
        """Starts an episode. `puzzle` is a puzzle without its answers, and None for other tasks."""
        self.task = puzzle or row
        self.list_results = []
        _seed_generators(seed)
        return self.env.reset(row, seed) if self.env else {"text": ""}

    def call(self, name: str, arguments: Json) -> Observation:
        """Runs one of the model's tool calls."""
        if name in self.harness_tools:
            observation = self.harness_tools[name](arguments, self.task)
        else:
            assert self.env
            observation = self.env.call(name, arguments)

        list_result = observation.pop("list_result", None)
        packed = None if list_result is None else copies.pack(list_result)
        if packed:
            self.list_results.append(ListResult(name, observation["text"], packed))
        return observation

    def finish(self) -> Json:
        """Ends the episode. Returns the environment's own reward with its name, and the copies that
        the reward functions will need."""
        own_reward = None
        if self.env and self.env.has_reward:
            own_reward = (self.env.name, as_reward(self.env.finish(), "get_reward"))

        instance = self.env.instance if self.env and self.code.rewards else None
        attributes = {} if instance is None else copies.pack_attributes(instance)
        return {"own": own_reward, "copy": {"attributes": attributes, "lists": self.list_results}}

    def score(self, row: Json, episodes: list[Json], seed: int, step: int, max_steps: int) -> Json:
        """Calls the reward functions on a group. Its episodes may come from other workers."""
        instance = self.env.instance if self.env else None
        env_class = None if instance is None else type(instance)
        trainer_state = SimpleNamespace(global_step=step, max_steps=max_steps)

        _seed_generators(seed)
        group = Group(row, episodes, env_class, trainer_state)
        return {"episodes": group.scores(self.code.rewards)}


def error_reply(error: BadInput, *, may_be_outage: bool = False) -> Json:
    """The reply that `envs/src/workers/process.rs` reads as an exception of the user's code."""
    cause, hint = error.args
    return {"error": [cause[-MAX_ERROR_CHARACTERS:], hint], "may_pass": may_be_outage}


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    # numpy is slow to import, so it is seeded only if the user's code has imported it.
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
