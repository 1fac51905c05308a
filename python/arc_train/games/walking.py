"""Games in which the arrow keys move a blue piece among walls."""

from random import Random
from typing import ClassVar, NamedTuple

from .rules import (
    BLUE,
    DARK,
    DOWN,
    GREEN,
    INTERACT,
    LEFT,
    MAGENTA,
    ORANGE,
    RED,
    RIGHT,
    SKY,
    UP,
    WHITE,
    YELLOW,
    Board,
    Cell,
    Move,
    Rules,
)

STEPS: dict[Move, Cell] = {UP: (-1, 0), DOWN: (1, 0), LEFT: (0, -1), RIGHT: (0, 1)}


class Place(NamedTuple):
    at: Cell
    # The coins, keys, boxes or closed gates that are on the board.
    things: frozenset[Cell] = frozenset()


class Maze(Rules[Place]):
    """Reach the green goal."""

    actions: ClassVar[list[int]] = [UP, DOWN, LEFT, RIGHT]
    floor, wall_colour, thing_colour = WHITE, DARK, YELLOW
    # The share of the cells that are walls, for each grade.
    density = 0.11

    def __init__(self, random: Random, side: int, grade: int) -> None:
        self.side, self.grade = side, grade
        self.free = [(row, column) for row in range(side) for column in range(side)]
        random.shuffle(self.free)
        self.goals = set[Cell]()
        self.marks: dict[Cell, int] = {}
        self.start = self.furnish(random)
        self.walls = self.take(round(self.density * grade * len(self.free)))

    def furnish(self, random: Random) -> Place:
        """Places all but the walls."""
        self.goals = set(self.take(1))
        return Place(self.free.pop())

    def take(self, count: int) -> frozenset[Cell]:
        return frozenset(self.free.pop() for _ in range(count))

    def take_line(self, random: Random) -> list[Cell]:
        """A whole row or column, off the edge."""
        axis, place = random.randrange(2), random.randrange(1, self.side - 1)
        line = [cell for cell in self.free if cell[axis] == place]
        self.free = [cell for cell in self.free if cell not in line]
        return line

    def is_open(self, cell: Cell) -> bool:
        return min(cell) >= 0 and max(cell) < self.side and cell not in self.walls

    def step(self, state: Place, move: Move) -> Place | None:
        ahead = beside(state.at, move)
        return self.enter(state, ahead, move) if self.is_open(ahead) else state

    def enter(self, state: Place, cell: Cell, move: Move) -> Place | None:
        return Place(cell, state.things)

    def is_won(self, state: Place) -> bool:
        return state.at in self.goals

    def is_interesting(self, solution: list[Move]) -> bool:
        return len(solution) > self.grade

    def draw(self, state: Place) -> Board:
        colours = dict.fromkeys(self.walls, self.wall_colour) | self.marks
        colours |= dict.fromkeys(self.goals, GREEN) | dict.fromkeys(state.things, self.thing_colour)
        colours[state.at] = BLUE
        cells = range(self.side)
        return [[colours.get((row, column), self.floor) for column in cells] for row in cells]


class Lava(Maze):
    """Reach the goal. A step onto red loses the level."""

    wall_colour = RED

    def step(self, state: Place, move: Move) -> Place | None:
        return None if beside(state.at, move) in self.walls else super().step(state, move)


class Coins(Maze):
    """Collect every yellow coin."""

    def furnish(self, random: Random) -> Place:
        return Place(self.free.pop(), self.take(self.grade + 1))

    def enter(self, state: Place, cell: Cell, move: Move) -> Place:
        return Place(cell, state.things - {cell})

    def is_won(self, state: Place) -> bool:
        return not state.things


class Keys(Maze):
    """An orange door before the goal opens once every yellow key is collected."""

    density = 0.05

    def furnish(self, random: Random) -> Place:
        self.door, *fence = self.take_line(random)
        self.marks = dict.fromkeys(fence, DARK) | {self.door: ORANGE}
        return super().furnish(random)._replace(things=self.take((self.grade + 1) // 2))

    def enter(self, state: Place, cell: Cell, move: Move) -> Place:
        is_barred = cell in self.marks and (cell != self.door or bool(state.things))
        return state if is_barred else Place(cell, state.things - {cell})

    def is_interesting(self, solution: list[Move]) -> bool:
        return self.door in path(self, solution)


class Ice(Maze):
    """Each move slides until something is in the way. Come to rest on the goal."""

    floor, density = SKY, 0.08

    def enter(self, state: Place, cell: Cell, move: Move) -> Place:
        while self.is_open(beside(cell, move)):
            cell = beside(cell, move)
        return Place(cell)


class Boxes(Maze):
    """Push every orange box onto a goal."""

    thing_colour, density = ORANGE, 0.05

    def furnish(self, random: Random) -> Place:
        # Two boxes on a larger board have more states than the search allows.
        count = 2 if self.grade == 3 and self.side <= 6 else 1
        self.goals = set(self.take(count))
        return Place(self.free.pop(), self.take(count))

    def enter(self, state: Place, cell: Cell, move: Move) -> Place:
        if cell not in state.things:
            return Place(cell, state.things)
        beyond = beside(cell, move)
        is_stuck = not self.is_open(beyond) or beyond in state.things
        return state if is_stuck else Place(cell, state.things - {cell} | {beyond})

    def is_won(self, state: Place) -> bool:
        return state.things == self.goals


class Gates(Maze):
    """Interacting on the yellow lever opens or closes the magenta gates before the goal."""

    actions: ClassVar[list[int]] = [UP, DOWN, LEFT, RIGHT, INTERACT]
    thing_colour, density = MAGENTA, 0.08

    def furnish(self, random: Random) -> Place:
        self.gates = frozenset(self.take_line(random))
        self.marks = {self.free.pop(): YELLOW}
        return super().furnish(random)._replace(things=self.gates)

    def step(self, state: Place, move: Move) -> Place | None:
        if move == INTERACT:
            return Place(state.at, state.things ^ self.gates) if state.at in self.marks else state
        return state if beside(state.at, move) in state.things else super().step(state, move)

    def is_interesting(self, solution: list[Move]) -> bool:
        return INTERACT in solution


def beside(cell: Cell, move: Move) -> Cell:
    return cell[0] + STEPS[move][0], cell[1] + STEPS[move][1]


def path(level: Maze, moves: list[Move]) -> list[Cell]:
    states = [level.start]
    for move in moves:
        states.append(level.step(states[-1], move) or states[-1])
    return [state.at for state in states]
