"""Games of tiles that are clicked. They have too many states to search, so each has a formula for
its shortest solution."""

from abc import abstractmethod
from random import Random
from typing import ClassVar

from .rules import BLACK, BLUE, CLICK, DARK, GREEN, ORANGE, RED, YELLOW, Board, Move, Rules

Colours = tuple[int, ...]
MOST_TILES_A_SIDE = 6


class Tiles(Rules[Colours]):
    """Tiles with gaps between them. The state is their colours, in reading order."""

    actions: ClassVar[list[int]] = [CLICK]

    def __init__(self, random: Random, side: int, grade: int) -> None:
        self.side, self.grade = min(side, MOST_TILES_A_SIDE), grade
        self.cells = [(2 * r + 1, 2 * c + 1) for r in range(self.side) for c in range(self.side)]

    def step(self, state: Colours, move: Move) -> Colours | None:
        if isinstance(move, tuple) and move in self.cells:
            return self.click(state, self.cells.index(move))
        return state

    @abstractmethod
    def click(self, state: Colours, tile: int) -> Colours | None: ...

    def draw(self, state: Colours) -> Board:
        colours, cells = dict(zip(self.cells, state, strict=True)), range(2 * self.side + 1)
        return [[colours.get((row, column), BLACK) for column in cells] for row in cells]


class Toggles(Tiles):
    """Light every tile. A click toggles its tile, from grade 2 those beside it too, and at grade 3
    also those above and below."""

    def __init__(self, random: Random, side: int, grade: int) -> None:
        super().__init__(random, side, grade)
        reach = [(0, 0), (0, 2), (2, 0)][:grade]
        self.effects = [
            sum(
                1 << tile
                for tile, (row, column) in enumerate(self.cells)
                if (abs(row - clicked[0]), abs(column - clicked[1])) in reach
            )
            for clicked in self.cells
        ]
        self.start = (YELLOW,) * len(self.cells)
        for tile in random.sample(range(len(self.cells)), grade * self.side // 2):
            self.start = self.click(self.start, tile)

    def click(self, state: Colours, tile: int) -> Colours:
        flips = self.effects[tile]
        return tuple(YELLOW + DARK - c if flips >> at & 1 else c for at, c in enumerate(state))

    def is_won(self, state: Colours) -> bool:
        return DARK not in state

    def solve(self) -> list[Move] | None:
        """Elimination over GF(2). Every solution is one plus a set of clicks that does nothing."""
        pivots: list[tuple[int, int]] = []

        def eliminate(effect: int, clicks: int) -> tuple[int, int]:
            for other, its_clicks in pivots:
                if effect ^ other < effect:
                    effect, clicks = effect ^ other, clicks ^ its_clicks
            return effect, clicks

        idle = [0]
        for tile, own in enumerate(self.effects):
            effect, clicks = eliminate(own, 1 << tile)
            if effect:
                pivots.append((effect, clicks))
            else:
                idle += [each ^ clicks for each in idle]
        _, clicks = eliminate(sum(1 << at for at, c in enumerate(self.start) if c == DARK), 0)
        fewest = min((clicks ^ each for each in idle), key=int.bit_count)
        return [cell for tile, cell in enumerate(self.cells) if fewest >> tile & 1]


class Matching(Tiles):
    """Make the lower tiles a copy of the upper ones. A click gives a lower tile its next colour."""

    def __init__(self, random: Random, side: int, grade: int) -> None:
        super().__init__(random, side, grade)
        self.cycle = [RED, BLUE, GREEN][: 2 if grade < 3 else 3]
        self.half = self.side * (1 if grade == 1 else self.side // 2)
        self.cells = self.cells[: self.half] + self.cells[-self.half :]
        self.start = tuple(random.choice(self.cycle) for _ in self.cells)

    def click(self, state: Colours, tile: int) -> Colours:
        following = self.cycle[(self.cycle.index(state[tile]) + 1) % len(self.cycle)]
        return state if tile < self.half else (*state[:tile], following, *state[tile + 1 :])

    def is_won(self, state: Colours) -> bool:
        return state[: self.half] == state[self.half :]

    def solve(self) -> list[Move]:
        places = [self.cycle.index(colour) for colour in self.start]
        tiles = zip(self.cells[self.half :], places, places[self.half :], strict=False)
        return [cell for cell, goal, own in tiles for _ in range((goal - own) % len(self.cycle))]


class Sweep(Tiles):
    """Click away the orange tiles. From grade 2, a click on a red one loses the level."""

    def __init__(self, random: Random, side: int, grade: int) -> None:
        super().__init__(random, side, grade)
        colours = [ORANGE] * (grade + 1) + [RED] * (2 * grade - 2)
        self.start = tuple(
            random.sample(colours + [DARK] * (len(self.cells) - len(colours)), len(self.cells))
        )

    def click(self, state: Colours, tile: int) -> Colours | None:
        return None if state[tile] == RED else (*state[:tile], DARK, *state[tile + 1 :])

    def is_won(self, state: Colours) -> bool:
        return ORANGE not in state

    def solve(self) -> list[Move]:
        return [cell for cell, c in zip(self.cells, self.start, strict=True) if c == ORANGE]
