"""The interface of a family of generated games.

A level's whole state is one hashable value. A search can therefore prove a level solvable with the
very rules by which the level is then played.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from random import Random
from typing import ClassVar, Generic, TypeVar

# Row and column.
Cell = tuple[int, int]
# The number of an ARC-AGI-3 action, or the cell that is clicked.
Move = int | Cell
# Colours, indexed by row and then by column.
Board = list[list[int]]
State = TypeVar("State", bound=Hashable)

# ARC-AGI-3's action numbers.
UP = 1
DOWN = 2
LEFT = 3
RIGHT = 4
INTERACT = 5
CLICK = 6

# ARC-AGI-3's colour numbers.
WHITE = 0
DARK = 3
BLACK = 5
MAGENTA = 6
RED = 8
BLUE = 9
SKY = 10
YELLOW = 11
ORANGE = 12
GREEN = 14

# The search visits at most this many states. A level that needs more is generated again, which
# bounds the time that a game takes to start.
MAX_SEARCH_STATES = 20_000


class Rules(ABC, Generic[State]):
    """One randomly generated level, which may turn out to be unsolvable."""

    # The actions that the player is offered.
    actions: ClassVar[list[int]]
    start: State

    @abstractmethod
    def __init__(self, random: Random, side: int, grade: int) -> None:
        """`side` is the width and height of the level, and `grade` its difficulty from 1 to 3."""

    @abstractmethod
    def step(self, state: State, move: Move) -> State | None:
        """The state after the move, or None if the move loses the level."""

    @abstractmethod
    def is_won(self, state: State) -> bool: ...

    @abstractmethod
    def draw(self, state: State) -> Board: ...

    def solve(self) -> list[Move] | None:
        """A shortest solution, or None if none is found. This breadth-first search tries only the
        keys, so a game of clicks must override it."""
        moves_to: dict[State, list[Move]] = {self.start: []}
        queue = [self.start]
        for state in queue:
            if self.is_won(state):
                return moves_to[state]
            for move in self.actions:
                next_state = self.step(state, move)
                is_full = len(moves_to) >= MAX_SEARCH_STATES
                if next_state is None or next_state in moves_to or is_full:
                    continue
                moves_to[next_state] = [*moves_to[state], move]
                queue.append(next_state)
        return None

    def is_interesting(self, solution: list[Move]) -> bool:
        """Whether a level with this shortest solution is worth playing."""
        return len(solution) > 0
