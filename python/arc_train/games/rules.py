"""What a family of generated games defines. A level's whole state is one hashable value, so a
search proves it solvable with the very rules that it is then played by."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from random import Random
from typing import ClassVar, Generic, TypeVar

# Row and column.
Cell = tuple[int, int]
# One of ARC-AGI-3's numbers, or the cell that is clicked.
Move = int | Cell
Board = list[list[int]]
State = TypeVar("State", bound=Hashable)

UP, DOWN, LEFT, RIGHT, INTERACT, CLICK = range(1, 7)
WHITE, DARK, BLACK, MAGENTA, RED, BLUE, SKY, YELLOW, ORANGE, GREEN = (
    0,
    3,
    5,
    6,
    8,
    9,
    10,
    11,
    12,
    14,
)
# A level whose search passes this is drawn again, which bounds the time to start a game.
MOST_STATES = 20_000


class Rules(ABC, Generic[State]):
    """One level. It may be unsolvable as it is drawn."""

    actions: ClassVar[list[int]]
    start: State

    @abstractmethod
    def __init__(self, random: Random, side: int, grade: int) -> None: ...

    @abstractmethod
    def step(self, state: State, move: Move) -> State | None:
        """`None` if the move loses the level."""

    @abstractmethod
    def is_won(self, state: State) -> bool: ...

    @abstractmethod
    def draw(self, state: State) -> Board: ...

    def solve(self) -> list[Move] | None:
        """A shortest solution, by breadth-first search over the keys."""
        paths: dict[State, list[Move]] = {self.start: []}
        queue = [self.start]
        for state in queue:
            if self.is_won(state):
                return paths[state]
            for move in self.actions:
                after = self.step(state, move)
                if after is not None and after not in paths and len(paths) < MOST_STATES:
                    paths[after] = [*paths[state], move]
                    queue.append(after)
        return None

    def is_interesting(self, solution: list[Move]) -> bool:
        return len(solution) > 0
