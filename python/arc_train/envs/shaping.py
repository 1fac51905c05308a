"""The worker that runs `rl.shaping.function`, for `envs/src/shaper.rs`.

There is only one such worker, so it imports the function itself, after the fork. Threads and
connections that the user's module starts on import therefore keep working.
"""

from collections.abc import Callable
from typing import Any

from arc_train import user_code
from arc_train.errors import BadInput

Json = dict[str, Any]

KEY = "rl.shaping.function"


class ShapingWorker:
    # Set by the first request, `load`.
    function: Callable[[Json], Any]

    def __init__(self, name: str) -> None:
        self.name = name

    def answer(self, request: Json) -> Json:
        try:
            if request["do"] == "load":
                self.function, _ = user_code.load(KEY, self.name)
                return {}
            # The number travels as text, because JSON has neither NaN nor infinity.
            return {"value": repr(self._value(request["episode"]))}
        except BadInput as error:
            return {"error": error.args}

    def _value(self, episode: Json) -> float:
        try:
            return float(self.function(episode))
        except (Exception, SystemExit) as error:
            cause = f"`{KEY}`: {self.name} failed: {user_code.account(error)}"
            hint = "it takes an episode, and must return a number from 0 to 1"
            raise BadInput(cause, hint) from error
