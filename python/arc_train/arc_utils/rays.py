"""Follow and draw straight lines, and let cells fall. A direction is (down, right), as (-1, 1)."""

import numpy as np
from numpy.typing import ArrayLike

from .transforms import Cell, Grid, as_grid


def ray(grid: ArrayLike, start: Cell, direction: Cell, background: int | None = 0) -> list[Cell]:
    """The cells after `start` up to the border or the first obstacle. None passes through all."""
    if tuple(direction) == (0, 0):
        raise ValueError("(0, 0) is no direction")
    whole, cells = as_grid(grid), []
    row, column = start[0] + direction[0], start[1] + direction[1]
    while 0 <= row < whole.shape[0] and 0 <= column < whole.shape[1]:
        if background is not None and whole[row, column] != background:
            break
        cells.append((row, column))
        row, column = row + direction[0], column + direction[1]
    return cells


def line(start: Cell, end: Cell) -> list[Cell]:
    """The cells of a level, upright or diagonal line, with both ends."""
    down, right = end[0] - start[0], end[1] - start[1]
    if down and right and abs(down) != abs(right):
        raise ValueError(f"{start} and {end} share no row, column or diagonal")
    steps = range(max(abs(down), abs(right)) + 1)
    return [(start[0] + k * int(np.sign(down)), start[1] + k * int(np.sign(right))) for k in steps]


def paint(grid: ArrayLike, cells: list[Cell], colour: int) -> Grid:
    """Gives that colour to the cells of a `ray`, a `line` or an object."""
    result = as_grid(grid)
    for row, column in cells:
        result[row, column] = colour
    return result


def fall(grid: ArrayLike, direction: Cell = (1, 0), background: int = 0) -> Grid:
    """Slides every cell towards a side until it meets the border or another cell."""
    quarters = {(1, 0): 0, (0, -1): 1, (-1, 0): 2, (0, 1): 3}[direction[0], direction[1]]
    turned = np.rot90(as_grid(grid), quarters)
    order = np.argsort(turned != background, axis=0, kind="stable")
    return np.rot90(np.take_along_axis(turned, order, 0), -quarters)
