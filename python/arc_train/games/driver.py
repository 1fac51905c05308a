"""Loads one game and takes its actions, as `arc-agi` does offline, but with none of its client."""

import inspect
import os
import sys
import types
from typing import Any

import numpy as np
from arcengine import ActionInput, ARCBaseGame, GameAction

from .generated import GeneratedGame

# A reply holds at most 1 MB, so a longer animation loses its start.
MOST_FRAMES = 128
DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


class Driver:
    game: ARCBaseGame

    def start(self, request: dict[str, Any]) -> dict[str, Any]:
        is_ours = "family" in request
        self.game = GeneratedGame(**request) if is_ours else load(request)
        observation = self.step({"id": 0, "data": {}})
        # Else a reset at a level's start would throw the completed levels away.
        os.environ["ONLY_RESET_LEVELS"] = "true"
        baseline = [len(each) for each in self.game.solutions] if is_ours else None
        return {"observation": observation, "baseline": baseline}

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        action = ActionInput(id=GameAction.from_id(request["id"]), data=request["data"])
        seen = self.game.perform_action(action, raw=True)
        *animation, frame = map(spell, seen.frame[-MOST_FRAMES:])
        return {
            "frame": frame,
            "animation": animation,
            "state": seen.state.value,
            "levels_completed": seen.levels_completed,
            "levels": seen.win_levels,
            "available_actions": list(seen.available_actions),
        }


def load(request: dict[str, str]) -> ARCBaseGame:
    module = sys.modules["game"] = types.ModuleType("game")
    exec(compile(request["source"], "<game>", "exec"), vars(module))
    kind = getattr(module, request["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, ARCBaseGame)):
        raise TypeError(f"its file has no subclass of ARCBaseGame called {request['class']}")
    return kind(**({"seed": 0} if "seed" in inspect.signature(kind).parameters else {}))


def spell(frame: object) -> str:
    """The engine lets a colour outside 0 to 15 through. It counts by its last four bits."""
    return str(DIGITS[np.asarray(frame) & 15].tobytes(), "ascii")
