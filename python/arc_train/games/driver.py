"""Loads one game and carries out its actions, for `envs/src/games/engine.rs`.

It behaves as the `arc-agi` package does offline, but needs only `arcengine`.
"""

import inspect
import os
import sys
import types
from typing import Any

import numpy as np
from arcengine import ActionInput, ARCBaseGame, GameAction

from .generated import GeneratedGame

# A sandbox's reply holds at most 1 MB, so an animation with more frames than this loses its start.
MAX_FRAMES = 128
RESET_ACTION = 0
HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


class Driver:
    game: ARCBaseGame

    def start(self, request: dict[str, Any]) -> dict[str, Any]:
        """`request` holds either the arguments of `GeneratedGame`, or a game file's `source` and
        the name of its `class`."""
        is_generated = "family" in request
        if is_generated:
            self.game = GeneratedGame(**request)
        else:
            self.game = load_game(request["source"], request["class"])

        observation = self.step({"id": RESET_ACTION, "data": {}})
        # Without this, a reset at the start of a level would throw the completed levels away.
        os.environ["ONLY_RESET_LEVELS"] = "true"

        baseline = [len(solution) for solution in self.game.solutions] if is_generated else None
        return {"observation": observation, "baseline": baseline}

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """Carries out one action, and returns what the player sees."""
        action = ActionInput(id=GameAction.from_id(request["id"]), data=request["data"])
        result = self.game.perform_action(action, raw=True)

        *animation, frame = map(frame_as_hex, result.frame[-MAX_FRAMES:])
        return {
            "frame": frame,
            "animation": animation,
            "state": result.state.value,
            "levels_completed": result.levels_completed,
            "levels": result.win_levels,
            "available_actions": list(result.available_actions),
        }


def load_game(source: str, class_name: str) -> ARCBaseGame:
    module = types.ModuleType("game")
    sys.modules["game"] = module
    exec(compile(source, "<game>", "exec"), vars(module))

    game_class = getattr(module, class_name, None)
    if not (isinstance(game_class, type) and issubclass(game_class, ARCBaseGame)):
        raise TypeError(f"its file has no subclass of ARCBaseGame called {class_name}")
    if "seed" in inspect.signature(game_class).parameters:
        return game_class(seed=0)
    return game_class()


def frame_as_hex(frame: object) -> str:
    """One hex digit for each cell, in reading order. The engine lets colours outside 0 to 15
    through, and only their lowest four bits count."""
    colours = np.asarray(frame) & 15  # [64, 64]
    return str(HEX_DIGITS[colours].tobytes(), "ascii")
