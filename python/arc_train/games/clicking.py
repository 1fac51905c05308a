"""Games in which the player clicks tiles.

These games have too many states to search, so each one computes its shortest solution directly.
"""

from abc import abstractmethod
from random import Random
from typing import ClassVar, NamedTuple

from .rules import BLACK, BLUE, CLICK, DARK, GREEN, ORANGE, RED, YELLOW, Board, Cell, Move, Rules

# The state of a level: the colour of each tile, in reading order.
Colours = tuple[int, ...]

MAX_TILES_PER_SIDE = 6


class Tiles(Rules[Colours]):
    """A square of tiles, with a gap of one cell around each. A tile is known by its index."""

    actions: ClassVar[list[int]] = [CLICK]

    def __init__(self, random: Random, side: int, grade: int) -> None:
        self.side = min(side, MAX_TILES_PER_SIDE)
        self.grade = grade
        # The cell of each tile.
        self.cells = [
            (2 * row + 1, 2 * column + 1) for row in range(self.side) for column in range(self.side)
        ]

    def step(self, state: Colours, move: Move) -> Colours | None:
        if isinstance(move, tuple) and move in self.cells:
            return self.click(state, self.cells.index(move))
        return state

    @abstractmethod
    def click(self, state: Colours, tile: int) -> Colours | None:
        """The state after a click on the tile, or None if the click loses the level."""

    def draw(self, state: Colours) -> Board:
        colours = dict(zip(self.cells, state, strict=True))
        indices = range(2 * self.side + 1)
        return [[colours.get((row, column), BLACK) for column in indices] for row in indices]


class Combination(NamedTuple):
    """A set of clicks, and the tiles that they toggle together. Bit `i` stands for tile `i`."""

    clicks: int
    toggled: int


class Toggles(Tiles):
    """Light every tile. A click toggles its tile. From grade 2 it also toggles the tiles to the
    left and right, and at grade 3 the tiles above and below too."""

    def __init__(self, random: Random, side: int, grade: int) -> None:
        super().__init__(random, side, grade)
        # For each tile, a bit mask of the tiles that a click on it toggles.
        self.toggle_masks = [self.toggle_mask(cell) for cell in self.cells]

        # Scrambling the won state by clicks guarantees a solution.
        self.start = (YELLOW,) * len(self.cells)
        for tile in random.sample(range(len(self.cells)), grade * self.side // 2):
            self.start = self.click(self.start, tile)

    def toggle_mask(self, clicked: Cell) -> int:
        # Distances in rows and columns. Neighbouring tiles are two cells apart.
        reached_distances = [(0, 0), (0, 2), (2, 0)][: self.grade]
        mask = 0
        for tile, (row, column) in enumerate(self.cells):
            if (abs(row - clicked[0]), abs(column - clicked[1])) in reached_distances:
                mask |= 1 << tile
        return mask

    def click(self, state: Colours, tile: int) -> Colours:
        mask = self.toggle_masks[tile]
        opposite = {YELLOW: DARK, DARK: YELLOW}
        return tuple(
            opposite[colour] if has_bit(mask, index) else colour
            for index, colour in enumerate(state)
        )

    def is_won(self, state: Colours) -> bool:
        return DARK not in state

    def solve(self) -> list[Move] | None:
        """Gaussian elimination over GF(2) finds one solution. Every other solution differs from it
        by a set of clicks that toggles nothing, so trying all such sets finds the shortest."""
        pivots: list[Combination] = []
        neutral_click_sets = [0]
        for tile, mask in enumerate(self.toggle_masks):
            reduced = eliminate(Combination(clicks=1 << tile, toggled=mask), pivots)
            if reduced.toggled:
                pivots.append(reduced)
            else:
                neutral_click_sets += [clicks ^ reduced.clicks for clicks in neutral_click_sets]

        dark_tiles = sum(1 << tile for tile, colour in enumerate(self.start) if colour == DARK)
        one_solution = eliminate(Combination(clicks=0, toggled=dark_tiles), pivots).clicks
        solutions = (one_solution ^ clicks for clicks in neutral_click_sets)
        shortest = min(solutions, key=int.bit_count)
        return [cell for tile, cell in enumerate(self.cells) if has_bit(shortest, tile)]


class Matching(Tiles):
    """Make the lower tiles a copy of the upper tiles. A click gives a lower tile the next colour of
    a cycle."""

    def __init__(self, random: Random, side: int, grade: int) -> None:
        super().__init__(random, side, grade)
        self.cycle = [RED, BLUE] if grade < 3 else [RED, BLUE, GREEN]

        # Only the top and the bottom rows have tiles.
        rows_per_half = 1 if grade == 1 else self.side // 2
        self.tiles_per_half = self.side * rows_per_half
        self.cells = self.cells[: self.tiles_per_half] + self.cells[-self.tiles_per_half :]
        self.start = tuple(random.choice(self.cycle) for _ in self.cells)

    def click(self, state: Colours, tile: int) -> Colours:
        if tile < self.tiles_per_half:
            return state
        next_position = (self.cycle.index(state[tile]) + 1) % len(self.cycle)
        return recolour(state, tile, self.cycle[next_position])

    def is_won(self, state: Colours) -> bool:
        return state[: self.tiles_per_half] == state[self.tiles_per_half :]

    def solve(self) -> list[Move]:
        positions = [self.cycle.index(colour) for colour in self.start]
        moves: list[Move] = []
        for upper_tile in range(self.tiles_per_half):
            lower_tile = upper_tile + self.tiles_per_half
            clicks = (positions[upper_tile] - positions[lower_tile]) % len(self.cycle)
            moves += [self.cells[lower_tile]] * clicks
        return moves


class Sweep(Tiles):
    """Click away the orange tiles. From grade 2 there are red tiles, and a click on one loses."""

    def __init__(self, random: Random, side: int, grade: int) -> None:
        super().__init__(random, side, grade)
        colours = [ORANGE] * (grade + 1) + [RED] * (2 * grade - 2)
        colours += [DARK] * (len(self.cells) - len(colours))
        self.start = tuple(random.sample(colours, len(self.cells)))

    def click(self, state: Colours, tile: int) -> Colours | None:
        return None if state[tile] == RED else recolour(state, tile, DARK)

    def is_won(self, state: Colours) -> bool:
        return ORANGE not in state

    def solve(self) -> list[Move]:
        tiles = zip(self.cells, self.start, strict=True)
        return [cell for cell, colour in tiles if colour == ORANGE]


def recolour(state: Colours, tile: int, colour: int) -> Colours:
    return (*state[:tile], colour, *state[tile + 1 :])


def has_bit(mask: int, index: int) -> bool:
    return bool(mask >> index & 1)


def eliminate(combination: Combination, pivots: list[Combination]) -> Combination:
    """Adds each pivot whose highest bit is among the toggled tiles, which clears that bit."""
    clicks, toggled = combination
    for pivot in pivots:
        if toggled ^ pivot.toggled < toggled:
            clicks ^= pivot.clicks
            toggled ^= pivot.toggled
    return Combination(clicks, toggled)
