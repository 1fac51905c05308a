"""Turn, mirror, scale, crop and paste whole grids."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Grid = NDArray[np.int_]
Cell = tuple[int, int]
Box = tuple[int, int, int, int]


def as_grid(grid: ArrayLike) -> Grid:
    """A copy as a numpy array. Every function here takes lists too, and changes no argument."""
    array = np.array(grid, dtype=int)
    if array.ndim != 2:
        raise ValueError(f"a grid has rows and columns, and this has the shape {array.shape}")
    return array


def rotate(grid: ArrayLike, quarters: int = 1) -> Grid:
    """Turns clockwise by that many right angles."""
    return np.rot90(as_grid(grid), -quarters)


def flip_lr(grid: ArrayLike) -> Grid:
    """Mirrors from left to right."""
    return as_grid(grid)[:, ::-1]


def flip_ud(grid: ArrayLike) -> Grid:
    """Mirrors from top to bottom."""
    return as_grid(grid)[::-1]


def transpose(grid: ArrayLike, anti: bool = False) -> Grid:
    """Mirrors in the main diagonal, or in the other one."""
    return rotate(grid, 2).T if anti else as_grid(grid).T


def upscale(grid: ArrayLike, factor: int) -> Grid:
    """Makes each cell a square with that side."""
    return as_grid(grid).repeat(factor, 0).repeat(factor, 1)


def downscale(grid: ArrayLike, factor: int) -> Grid:
    """Undoes `upscale`, and fails if the squares are not each of one colour."""
    small = as_grid(grid)[::factor, ::factor]
    if not np.array_equal(upscale(small, factor), grid):
        raise ValueError(f"the grid does not consist of plain {factor}x{factor} squares")
    return small


def bounding_box(mask: ArrayLike) -> Box:
    """(top, left, bottom, right) of the cells that are true. Bottom and right lie just outside."""
    rows, columns = np.nonzero(as_grid(mask))
    if not rows.size:
        raise ValueError("there is no such cell")
    return int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1


def crop(grid: ArrayLike, box: Box) -> Grid:
    """The part in a `bounding_box`."""
    top, left, bottom, right = box
    return as_grid(grid)[top:bottom, left:right]


def trim(grid: ArrayLike, background: int = 0) -> Grid:
    """Cuts off the margin of background."""
    return crop(grid, bounding_box(as_grid(grid) != background))


def paste(grid: ArrayLike, patch: ArrayLike, at: Cell, transparent: int | None = None) -> Grid:
    """Draws `patch` with its corner at (row, column). What falls outside is lost."""
    result = as_grid(grid)
    for (row, column), colour in np.ndenumerate(as_grid(patch)):
        row, column = row + at[0], column + at[1]
        if colour != transparent and 0 <= row < result.shape[0] and 0 <= column < result.shape[1]:
            result[row, column] = colour
    return result


def shift(grid: ArrayLike, down: int, right: int, background: int = 0) -> Grid:
    """Moves everything, and fills in with background."""
    return paste(np.full_like(as_grid(grid), background), grid, (down, right))
