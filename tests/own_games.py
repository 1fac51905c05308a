"""A small game in ARC Prize's folder layout, and helpers for the tests of games."""

import json
import subprocess
import sys
from pathlib import Path

from conftest import required

ROOT = Path(__file__).parents[1]
SECRET = "hidden-7f3a9c"
CONFIG = """
run.dir = "run"
model = {{ name = "{model}", dtype = "fp32" }}
env.kind = "games"
eval = {{ tasks = "games", samples = 1, overlaps = "allow" }}
distill.tasks = "games"
"""
# Level n is won by moving 2n steps to the right, and lost by moving down. A bar in the last row
# counts the actions.
CORRIDOR = """
import numpy as np
from arcengine import ARCBaseGame, Level, Sprite

class {name}(ARCBaseGame):
    def __init__(self):
        self.secret = "{secret}"
        super().__init__("corridor", [Level() for _ in range(3)], available_actions=[2, 3, 4, 6])

    def on_set_level(self, level):
        self.place, self.spent, self.is_moving = 0, 0, False
        self.draw()

    def draw(self, offset=0):
        board = np.zeros((64, 64), int)
        board[8:12, 4 * self.place + offset :][:, :4] = 9
        board[63, : self.spent] = 15
        self.current_level.remove_all_sprites()
        self.current_level.add_sprite(Sprite(board))

    def step(self):
        action = self.action.id.value
        if action == 4 and not self.is_moving:
            self.is_moving = True
            return self.draw(2)
        self.is_moving = False
        self.spent += action != 0
        self.place = max(0, self.place + (action == 4) - (action == 3))
        if self.level_index == 1 and action == 4:
            {fault}
        self.draw()
        if action == 2:
            self.lose()
        elif self.place == 2 * self.level_index + 2:
            self.next_level()
        self.complete_action()
"""


def add_game(folder, name="walk", fault="pass", version="v1", **metadata):
    """Writes a corridor game, and returns its folder.

    `fault` is a statement that runs at the first step to the right in the second level.
    """
    game_folder = folder / "games" / name / version
    game_folder.mkdir(parents=True)
    source = CORRIDOR.format(name=name.capitalize(), secret=SECRET, fault=fault)
    (game_folder / f"{name}.py").write_text(source)
    defaults = {"game_id": f"{name}-{version}", "baseline_actions": [3, 4, 12]}
    (game_folder / "metadata.json").write_text(json.dumps(defaults | metadata))
    return game_folder


def games_python():
    """The interpreter that has `arcengine`. Skips the test if it is missing, except in CI."""
    return required(Path(sys.prefix) / "games") / "bin/python"


def set_up(arc, model="nobody/no-model-is-fetched"):
    games_python()
    (arc.folder / "run.toml").write_text(CONFIG.format(model=model))
    return add_game(arc.folder)


def in_games_python(arc, script, *arguments):
    """Runs a script of the repository in that interpreter, and returns the JSON that it prints."""
    command = [games_python(), "-B", ROOT / script, *arguments]
    return json.loads(subprocess.check_output(command, cwd=arc.folder))


def generated(**keys):
    """The value of `--set` for a list of generated games."""
    entries = ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
    return "{ generate = { " + entries + " } }"
