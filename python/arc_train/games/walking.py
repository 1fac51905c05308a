"""Games in which the arrow keys move a blue piece among walls.

`Maze` is the plainest of them. The others override the parts of it that they change.
"""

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

# The change of row and column for each arrow key.
OFFSETS: dict[Move, Cell] = {UP: (-1, 0), DOWN: (1, 0), LEFT: (0, -1), RIGHT: (0, 1)}


class Position(NamedTuple):
    """The state of a level: everything that moves can change."""

    player: Cell
    # The coins, keys, boxes or closed gates that are on the board.
    items: frozenset[Cell] = frozenset()


class Maze(Rules[Position]):
    """Reach the green goal."""

    actions: ClassVar[list[int]] = [UP, DOWN, LEFT, RIGHT]
    floor_colour = WHITE
    wall_colour = DARK
    item_colour = YELLOW
    # This share of the unused cells, times the grade, becomes walls.
    wall_density = 0.11

    def __init__(self, random: Random, side: int, grade: int) -> None:
        self.side = side
        self.grade = grade
        # Shuffled, so that taking the last cell takes a random cell.
        self.unused_cells = [(row, column) for row in range(side) for column in range(side)]
        random.shuffle(self.unused_cells)

        self.goals = set[Cell]()
        # The colours of a family's own fixed objects, such as a door or a lever.
        self.fixtures: dict[Cell, int] = {}
        self.start = self.place_objects(random)
        self.walls = self.take_cells(round(self.wall_density * grade * len(self.unused_cells)))

    def place_objects(self, random: Random) -> Position:
        """Places everything but the walls, and returns the starting position."""
        self.goals = set(self.take_cells(1))
        return Position(self.take_cell())

    def take_cell(self) -> Cell:
        return self.unused_cells.pop()

    def take_cells(self, count: int) -> frozenset[Cell]:
        return frozenset(self.take_cell() for _ in range(count))

    def take_line(self, random: Random) -> list[Cell]:
        """Takes a whole row or column that is not on the edge. Its cells come in random order."""
        axis = random.randrange(2)
        index = random.randrange(1, self.side - 1)
        line = [cell for cell in self.unused_cells if cell[axis] == index]
        self.unused_cells = [cell for cell in self.unused_cells if cell not in line]
        return line

    def is_open(self, cell: Cell) -> bool:
        """Whether the cell is on the board, and is not a wall."""
        return min(cell) >= 0 and max(cell) < self.side and cell not in self.walls

    def step(self, state: Position, move: Move) -> Position | None:
        ahead = neighbour(state.player, move)
        return self.enter(state, ahead, move) if self.is_open(ahead) else state

    def enter(self, state: Position, cell: Cell, move: Move) -> Position | None:
        """The position after the player tries to step onto an open cell."""
        return Position(cell, state.items)

    def is_won(self, state: Position) -> bool:
        return state.player in self.goals

    def is_interesting(self, solution: list[Move]) -> bool:
        return len(solution) > self.grade

    def draw(self, state: Position) -> Board:
        # Each layer is drawn over the layers before it.
        colours = dict.fromkeys(self.walls, self.wall_colour)
        colours |= self.fixtures
        colours |= dict.fromkeys(self.goals, GREEN)
        colours |= dict.fromkeys(state.items, self.item_colour)
        colours[state.player] = BLUE

        indices = range(self.side)
        return [
            [colours.get((row, column), self.floor_colour) for column in indices] for row in indices
        ]


class Lava(Maze):
    """Reach the goal. The walls are red lava, and a step onto lava loses the level."""

    wall_colour = RED

    def step(self, state: Position, move: Move) -> Position | None:
        if neighbour(state.player, move) in self.walls:
            return None
        return super().step(state, move)


class Coins(Maze):
    """Collect every yellow coin."""

    def place_objects(self, random: Random) -> Position:
        player = self.take_cell()
        coins = self.take_cells(self.grade + 1)
        return Position(player, coins)

    def enter(self, state: Position, cell: Cell, move: Move) -> Position:
        return Position(cell, state.items - {cell})

    def is_won(self, state: Position) -> bool:
        return not state.items


class Keys(Maze):
    """Reach the goal behind a fence. Its orange door opens once every yellow key is collected."""

    wall_density = 0.05

    def place_objects(self, random: Random) -> Position:
        self.door, *fence = self.take_line(random)
        self.fixtures = dict.fromkeys(fence, DARK) | {self.door: ORANGE}

        player = super().place_objects(random).player
        keys = self.take_cells((self.grade + 1) // 2)
        return Position(player, keys)

    def enter(self, state: Position, cell: Cell, move: Move) -> Position:
        is_open_door = cell == self.door and not state.items
        if cell in self.fixtures and not is_open_door:
            return state
        return Position(cell, state.items - {cell})

    def is_interesting(self, solution: list[Move]) -> bool:
        return self.door in visited_cells(self, solution)


class Ice(Maze):
    """Each move slides the player until something is in the way. Come to rest on the goal."""

    floor_colour = SKY
    wall_density = 0.08

    def enter(self, state: Position, cell: Cell, move: Move) -> Position:
        while self.is_open(neighbour(cell, move)):
            cell = neighbour(cell, move)
        return Position(cell)


class Boxes(Maze):
    """Push every orange box onto a goal."""

    item_colour = ORANGE
    wall_density = 0.05

    def place_objects(self, random: Random) -> Position:
        # Two boxes on a larger board have more states than the search allows.
        box_count = 2 if self.grade == 3 and self.side <= 6 else 1
        self.goals = set(self.take_cells(box_count))
        player = self.take_cell()
        boxes = self.take_cells(box_count)
        return Position(player, boxes)

    def enter(self, state: Position, cell: Cell, move: Move) -> Position:
        if cell not in state.items:
            return Position(cell, state.items)

        behind_box = neighbour(cell, move)
        if not self.is_open(behind_box) or behind_box in state.items:
            return state
        return Position(cell, (state.items - {cell}) | {behind_box})

    def is_won(self, state: Position) -> bool:
        return state.items == self.goals


class Gates(Maze):
    """Reach the goal behind magenta gates. Interacting on the yellow lever opens or closes them."""

    actions: ClassVar[list[int]] = [UP, DOWN, LEFT, RIGHT, INTERACT]
    item_colour = MAGENTA
    wall_density = 0.08

    def place_objects(self, random: Random) -> Position:
        self.gates = frozenset(self.take_line(random))
        self.lever = self.take_cell()
        self.fixtures = {self.lever: YELLOW}

        player = super().place_objects(random).player
        return Position(player, self.gates)

    def step(self, state: Position, move: Move) -> Position | None:
        if move == INTERACT:
            if state.player != self.lever:
                return state
            return Position(state.player, state.items ^ self.gates)

        if neighbour(state.player, move) in state.items:
            return state
        return super().step(state, move)

    def is_interesting(self, solution: list[Move]) -> bool:
        return INTERACT in solution


def neighbour(cell: Cell, move: Move) -> Cell:
    row_offset, column_offset = OFFSETS[move]
    return cell[0] + row_offset, cell[1] + column_offset


def visited_cells(level: Maze, moves: list[Move]) -> list[Cell]:
    """The player's cell at the start and after each move."""
    state = level.start
    cells = [state.player]
    for move in moves:
        state = level.step(state, move) or state
        cells.append(state.player)
    return cells
