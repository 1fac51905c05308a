"""Find mirror and rotation symmetries."""

import numpy as np
from numpy.typing import ArrayLike

from .transforms import Grid, as_grid, flip_lr, flip_ud, rotate, transpose


def views(grid: ArrayLike) -> dict[str, Grid]:
    """The eight turned and mirrored copies, by name."""
    return {
        "identity": as_grid(grid),
        **{f"rotate_{90 * quarters}": rotate(grid, quarters) for quarters in (1, 2, 3)},
        "flip_lr": flip_lr(grid),
        "flip_ud": flip_ud(grid),
        "transpose": transpose(grid),
        "anti_transpose": transpose(grid, anti=True),
    }


def matching_views(grid: ArrayLike, other: ArrayLike) -> list[str]:
    """The names of the `views` of `grid` that equal `other`."""
    return [name for name, view in views(grid).items() if np.array_equal(view, other)]


def symmetries(grid: ArrayLike) -> list[str]:
    """The names of the `views` that leave it as it is, but for the identity."""
    return matching_views(grid, grid)[1:]


def mirror_axis(grid: ArrayLike, vertical: bool = True, hidden: int | None = None) -> float | None:
    """The column, or else the row, of a mirror line that may lie off centre: 2.5 is between two.

    Cells of the colour `hidden` match anything. At least half of the grid must have a mirror image.
    """
    whole = as_grid(grid) if vertical else transpose(grid)
    width = whole.shape[1]
    for twice in sorted(range(2 * width - 1), key=lambda twice: abs(twice - width + 1)):
        part = whole[:, max(0, twice - width + 1) : twice + 1]
        known = (part != hidden) & (part[:, ::-1] != hidden)
        if (
            2 * part.shape[1] >= max(width, 4)
            and known.any()
            and (part == part[:, ::-1])[known].all()
        ):
            return twice / 2
    return None
