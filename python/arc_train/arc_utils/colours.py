"""Count, compare and replace colours."""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike

from .transforms import Grid, as_grid


def colour_counts(grid: ArrayLike) -> dict[int, int]:
    """How many cells each colour has, the commonest first."""
    return dict(Counter(as_grid(grid).ravel().tolist()).most_common())


def background_colour(grid: ArrayLike) -> int:
    """The commonest colour."""
    return next(iter(colour_counts(grid)))


def recolour(grid: ArrayLike, table: dict[int, int]) -> Grid:
    """Replaces all the colours in {old: new} at once, so two can be swapped."""
    before, after = as_grid(grid), as_grid(grid)
    for old, new in table.items():
        after[before == old] = new
    return after


def colour_map(before: ArrayLike, after: ArrayLike) -> dict[int, int] | None:
    """The table with which `recolour` makes one grid of the other, if there is one."""
    old, new = as_grid(before), as_grid(after)
    table = dict(zip(old.ravel().tolist(), new.ravel().tolist(), strict=False))
    return table if np.array_equal(recolour(old, table), new) else None


def differences(before: ArrayLike, after: ArrayLike) -> list[tuple[int, int, int, int]]:
    """(row, column, old colour, new colour) of each cell in which two grids of a size differ."""
    old, new = as_grid(before), as_grid(after)
    if old.shape != new.shape:
        raise ValueError(f"the sizes differ: {old.shape} and {new.shape}")
    return [(r, c, int(old[r, c]), int(new[r, c])) for r, c in np.argwhere(old != new).tolist()]
