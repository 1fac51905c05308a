"""Takes the actions of `play`'s stored episodes again in ARC Prize's own toolkit, offline, and
prints its scorecard as JSON. It runs in the games' interpreter, with `arc-agi` installed.

Arguments: the folder of games, and an episodes.jsonl.
"""

import json
import logging
import os
import sys
from typing import Any

# Its default mode contacts a server, and this variable overrides its argument.
os.environ["OPERATION_MODE"] = "offline"

from arc_agi import Arcade, OperationMode
from arcengine import GameAction

NAMES = ["reset", "up", "down", "left", "right", "interact", "click", "undo"]


def replay(arcade: Arcade, episode: dict[str, Any]) -> bool:
    """Whether every frame is the stored one."""
    os.environ["ONLY_RESET_LEVELS"] = "false"
    game = arcade.make(episode["game"])
    os.environ["ONLY_RESET_LEVELS"] = "true"
    pixels, are_same = [0] * 4096, True
    for step in episode["replay"]:
        if step["action"]:
            name, *place = step["action"].replace(",", " ").split()
            data = dict(zip("xy", map(int, place), strict=False))
            game.step(GameAction.from_id(NAMES.index(name)), data)
        for first, digits in step["pixels"]:
            pixels[first : first + len(digits)] = [int(digit, 16) for digit in digits]
        are_same &= (game.observation_space.frame[-1].ravel() & 15).tolist() == pixels
    return are_same


def main(folder: str, episodes: str) -> None:
    logging.disable(logging.INFO)
    arcade = Arcade(operation_mode=OperationMode.OFFLINE, environments_dir=folder)
    with open(episodes) as lines:
        same_frames = [replay(arcade, json.loads(line)["game"]) for line in lines]
    card = arcade.get_scorecard()
    games = {
        each.id.split("-")[0]: [each.score / 100, each.levels_completed, each.actions, each.resets]
        for each in card.environments
    }
    print(json.dumps({"score": card.score / 100, "games": games, "same_frames": all(same_frames)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
