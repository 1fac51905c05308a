"""Restore cells that a patch of one colour hides. Those that cannot be told keep that colour."""

import numpy as np
from numpy.typing import ArrayLike

from .patterns import period
from .symmetry import mirror_axis, views
from .transforms import Grid, as_grid, bounding_box, crop, shift


def recover_by_symmetry(grid: ArrayLike, hidden: int) -> Grid:
    """Uses every mirror and turn that the visible cells obey, and mirror lines off centre."""
    result = as_grid(grid)
    height, width = result.shape
    column, row = (mirror_axis(result, vertical, hidden) for vertical in (True, False))
    while True:
        images = [view for view in views(result).values() if view.shape == result.shape]
        if column is not None:
            images.append(shift(result[:, ::-1], 0, int(2 * column) - width + 1, hidden))
        if row is not None:
            images.append(shift(result[::-1], int(2 * row) - height + 1, 0, hidden))
        missing = (result == hidden).sum()
        for image in images:
            known = (result != hidden) & (image != hidden)
            if known.any() and (result == image)[known].all():
                result = np.where(result == hidden, image, result)
        if (result == hidden).sum() == missing:
            return result


def recover_by_period(grid: ArrayLike, hidden: int) -> Grid:
    """Uses the repetition that the visible cells obey."""
    result = as_grid(grid)
    rows, columns = period(result, hidden)
    for row, column in np.ndindex(rows, columns):
        alike = result[row::rows, column::columns]
        seen = np.unique(alike[alike != hidden])
        if len(seen) == 1:
            alike[:] = seen[0]
    return result


def hidden_part(grid: ArrayLike, restored: ArrayLike, hidden: int) -> Grid:
    """The part of `restored` that the colour `hidden` covers in `grid`."""
    return crop(restored, bounding_box(as_grid(grid) == hidden))
