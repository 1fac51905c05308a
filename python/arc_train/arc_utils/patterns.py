"""Find repetition, copies of a patch, and panels between dividing lines."""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from .transforms import Cell, Grid, as_grid


def period(grid: ArrayLike, hidden: int | None = None) -> tuple[int, int]:
    """The fewest (rows, columns) after which it repeats. The colour `hidden` matches anything."""

    blank = -1 if hidden is None else hidden

    def shortest(lines: Grid) -> int:
        for step in range(1, len(lines)):
            classes = [np.ma.masked_equal(lines[first::step], blank) for first in range(step)]
            if all((each.min(0) == each.max(0)).filled(True).all() for each in classes):
                return step
        return len(lines)

    return shortest(as_grid(grid)), shortest(as_grid(grid).T)


def tile(patch: ArrayLike, height: int, width: int) -> Grid:
    """Repeats it to fill that size, from the top left."""
    small = as_grid(patch)
    return small.take(range(height), 0, mode="wrap").take(range(width), 1, mode="wrap")


def find_patch(grid: ArrayLike, patch: ArrayLike, wildcard: int | None = None) -> list[Cell]:
    """The (row, column) of each place where it occurs. Its colour `wildcard` matches anything."""
    whole, small = as_grid(grid), as_grid(patch)
    if small.shape[0] > whole.shape[0] or small.shape[1] > whole.shape[1]:
        return []
    windows = np.lib.stride_tricks.sliding_window_view(whole, small.shape)
    matches = ((windows == small) | (small == wildcard)).all(axis=(2, 3))
    return [(row, column) for row, column in np.argwhere(matches).tolist()]


def split_panels(grid: ArrayLike, divider: int) -> list[list[Grid]]:
    """The rows of panels between whole rows and columns of the colour `divider`."""
    whole = as_grid(grid)

    def spans(axis: int) -> list[slice]:
        lines = np.flatnonzero((whole == divider).all(axis)).tolist()
        edges = [-1, *lines, whole.shape[1 - axis]]
        return [slice(a + 1, b) for a, b in pairwise(edges) if b > a + 1]

    return [[whole[rows, columns] for columns in spans(0)] for rows in spans(1)]
