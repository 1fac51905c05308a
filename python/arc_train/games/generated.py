"""Generates a game of one of our families from a seed, and runs it on `arcengine`."""

from random import Random
from typing import Any

from arcengine import ARCBaseGame, Camera, GameAction, Level, Sprite

from .clicking import Matching, Sweep, Toggles
from .rules import BLACK, Move, Rules
from .walking import Boxes, Coins, Gates, Ice, Keys, Lava, Maze

# `envs/src/games/catalog.rs` lists the same names.
FAMILIES: dict[str, type[Rules[Any]]] = {
    "maze": Maze,
    "lava": Lava,
    "coins": Coins,
    "keys": Keys,
    "ice": Ice,
    "boxes": Boxes,
    "gates": Gates,
    "toggles": Toggles,
    "colours": Matching,
    "sweep": Sweep,
}
COLOUR_COUNT = 16


class GeneratedGame(ARCBaseGame):  # type: ignore[misc]
    """A game with one level for each of `grades`. If any grade is 3, the colours are shuffled."""

    def __init__(self, family: str, seed: str, side: int, grades: list[int]) -> None:
        random = Random(seed)

        # For each level, its rules and a shortest solution.
        self.rules: list[Rules[Any]] = []
        self.solutions: list[list[Move]] = []
        for grade in grades:
            rules, solution = generate_level(FAMILIES[family], random, side, grade)
            self.rules.append(rules)
            self.solutions.append(solution)

        self.palette = list(range(COLOUR_COUNT))
        if 3 in grades:
            self.palette = random.sample(range(COLOUR_COUNT), COLOUR_COUNT)

        board_sides = [len(rules.draw(rules.start)) for rules in self.rules]
        levels = [Level(grid_size=(board_side, board_side)) for board_side in board_sides]
        camera = Camera(letter_box=self.palette[BLACK])
        super().__init__(seed, levels, camera, available_actions=FAMILIES[family].actions)

    def on_set_level(self, level: Level) -> None:
        """The engine calls this when a level starts or is reset."""
        self.show(self.rules[self.level_index].start)

    def step(self) -> None:
        """The engine calls this to carry out `self.action`."""
        rules = self.rules[self.level_index]
        move = self.move()
        state = self.state if move is None else rules.step(self.state, move)

        if state is None:
            self.lose()
        else:
            self.show(state)
            if rules.is_won(state):
                self.next_level()
        self.complete_action()

    def move(self) -> Move | None:
        """The current action as a move. None for a reset, or for a click outside the board."""
        if self.action.id == GameAction.RESET:
            return None
        is_click = self.action.id == GameAction.ACTION6
        if not is_click:
            return int(self.action.id.value)

        point = self.camera.display_to_grid(self.action.data["x"], self.action.data["y"])
        if point is None:
            return None
        column, row = point
        return row, column

    def show(self, state: object) -> None:
        """Makes `state` the current state, and draws the whole board as one sprite."""
        self.state = state
        board = self.rules[self.level_index].draw(state)
        pixels = [[self.palette[colour] for colour in row] for row in board]
        self.current_level.remove_all_sprites()
        self.current_level.add_sprite(Sprite(pixels))


def generate_level(
    family: type[Rules[Any]], random: Random, side: int, grade: int
) -> tuple[Rules[Any], list[Move]]:
    """Generates levels until one is solvable and interesting. Returns it with its solution."""
    while True:
        rules = family(random, side, grade)
        solution = rules.solve()
        if solution is not None and rules.is_interesting(solution):
            return rules, solution
