"""Replays `play`'s stored episodes in ARC Prize's own toolkit, and prints its scorecard as JSON.

    official_scorecard.py GAMES_FOLDER EPISODES_JSONL

The script works offline. It runs in the games' interpreter, which must have `arc-agi` installed.
"""

import json
import logging
import os
import sys
from typing import Any

# By default the toolkit contacts a server, and this variable overrides its `operation_mode`.
os.environ["OPERATION_MODE"] = "offline"

from arc_agi import Arcade, OperationMode
from arcengine import GameAction

# An action's index here is its id in the toolkit.
ACTION_NAMES = ["reset", "up", "down", "left", "right", "interact", "click", "undo"]


def replay(arcade: Arcade, episode: dict[str, Any]) -> bool:
    """Takes the episode's actions again. Returns whether every frame equals the stored frame."""
    # Start from the first level. After that, a reset restarts only the current level.
    os.environ["ONLY_RESET_LEVELS"] = "false"
    game = arcade.make(episode["game"])
    os.environ["ONLY_RESET_LEVELS"] = "true"

    stored_frame = [0] * (64 * 64)
    frames_match = True
    for step in episode["replay"]:
        if step["action"]:
            name, *coordinates = step["action"].replace(",", " ").split()
            data = dict(zip("xy", map(int, coordinates), strict=False))
            game.step(GameAction.from_id(ACTION_NAMES.index(name)), data)

        # A step stores only the runs of pixels that changed, as hexadecimal digits.
        for start, digits in step["pixels"]:
            stored_frame[start : start + len(digits)] = [int(digit, 16) for digit in digits]
        official_frame = (game.observation_space.frame[-1].ravel() & 15).tolist()
        if official_frame != stored_frame:
            frames_match = False
    return frames_match


def main(folder: str, episodes: str) -> None:
    logging.disable(logging.INFO)
    arcade = Arcade(operation_mode=OperationMode.OFFLINE, environments_dir=folder)
    with open(episodes) as lines:
        same_frames = [replay(arcade, json.loads(line)["game"]) for line in lines]

    # The toolkit's scores are percentages, and its game ids end with a version.
    card = arcade.get_scorecard()
    games = {
        game.id.split("-")[0]: [game.score / 100, game.levels_completed, game.actions, game.resets]
        for game in card.environments
    }
    print(json.dumps({"score": card.score / 100, "games": games, "same_frames": all(same_frames)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
