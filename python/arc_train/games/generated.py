"""A seeded game of one of our families, on `arcengine`."""

from random import Random
from typing import Any

from arcengine import ARCBaseGame, Camera, GameAction, Level, Sprite

from .clicking import Matching, Sweep, Toggles
from .rules import BLACK, Move, Rules
from .walking import Boxes, Coins, Gates, Ice, Keys, Lava, Maze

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


class GeneratedGame(ARCBaseGame):  # type: ignore[misc]
    """It has a level for each grade. With one of grade 3, it has colours of its own."""

    def __init__(self, family: str, seed: str, side: int, grades: list[int]) -> None:
        random = Random(seed)
        drawn = [solvable(FAMILIES[family], random, side, grade) for grade in grades]
        self.rules = [rules for rules, _ in drawn]
        self.solutions = [solution for _, solution in drawn]
        self.palette = random.sample(range(16), 16) if 3 in grades else list(range(16))
        sides = [len(rules.draw(rules.start)) for rules in self.rules]
        levels = [Level(grid_size=(each, each)) for each in sides]
        camera = Camera(letter_box=self.palette[BLACK])
        super().__init__(seed, levels, camera, available_actions=FAMILIES[family].actions)

    def on_set_level(self, level: Level) -> None:
        self.show(self.rules[self.level_index].start)

    def step(self) -> None:
        rules, move = self.rules[self.level_index], self.move()
        state = self.state if move is None else rules.step(self.state, move)
        if state is None:
            self.lose()
        else:
            self.show(state)
            if rules.is_won(state):
                self.next_level()
        self.complete_action()

    def move(self) -> Move | None:
        if self.action.id == GameAction.ACTION6:
            cell = self.camera.display_to_grid(self.action.data["x"], self.action.data["y"])
            return None if cell is None else (cell[1], cell[0])
        return None if self.action.id == GameAction.RESET else int(self.action.id.value)

    def show(self, state: object) -> None:
        self.state = state
        board = self.rules[self.level_index].draw(state)
        self.current_level.remove_all_sprites()
        self.current_level.add_sprite(Sprite([[self.palette[c] for c in row] for row in board]))


def solvable(
    family: type[Rules[Any]], random: Random, side: int, grade: int
) -> tuple[Rules[Any], list[Move]]:
    while True:
        rules = family(random, side, grade)
        solution = rules.solve()
        if solution is not None and rules.is_interesting(solution):
            return rules, solution
