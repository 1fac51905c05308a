"""Loads the reward function that `rl.shaping.function` names. It is the user's own code, and runs
in the trainer's process."""

import json
from collections.abc import Callable

from arc_train import user_code
from arc_train.errors import BadInput

KEY = "rl.shaping.function"


def load(name: str) -> Callable[[str], float]:
    """The function, as one of an episode's JSON."""
    function, _ = user_code.load(KEY, name)

    def shape(episode: str) -> float:
        try:
            return float(function(json.loads(episode)))
        except (Exception, SystemExit) as error:
            hint = "it takes an episode, and must return a number from 0 to 1"
            raise BadInput(f"`{KEY}`: {name} failed: {user_code.account(error)}", hint) from error

    return shape
