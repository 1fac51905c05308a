"""Find connected objects, their shapes, and what they enclose."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .transforms import Box, Cell, Grid, as_grid

_SIDES = [(-1, 0), (0, -1), (0, 1), (1, 0)]
_CORNERS = [(-1, -1), (-1, 1), (1, -1), (1, 1)]


class Object(NamedTuple):
    """Has `cells` (row, column), `colours`, `size`, `box`, and `patch`: itself on background."""

    cells: list[Cell]
    colours: list[int]
    size: int
    box: Box
    patch: Grid

    def __repr__(self) -> str:
        return f"Object(colours={self.colours}, size={self.size}, box={self.box})"


def _region(grid: Grid, start: Cell, diagonal: bool) -> list[Cell]:
    found, edge = {start}, [start]
    for row, column in edge:
        for down, right in _SIDES + _CORNERS * diagonal:
            cell = row + down, column + right
            is_inside = 0 <= cell[0] < grid.shape[0] and 0 <= cell[1] < grid.shape[1]
            if is_inside and cell not in found and grid[cell] == grid[start]:
                found.add(cell)
                edge.append(cell)
    return sorted(found)


def find_objects(
    grid: ArrayLike, background: int = 0, diagonal: bool = False, multicolour: bool = False
) -> list[Object]:
    """Each connected `Object`, in reading order. By default cells join by sides and colour."""
    whole = as_grid(grid)
    kinds = as_grid(whole != background) if multicolour else whole
    objects, seen = [], set[Cell]()
    for row, column in np.argwhere(whole != background).tolist():
        if (row, column) in seen:
            continue
        cells = _region(kinds, (row, column), diagonal)
        seen.update(cells)
        rows, columns = np.array(cells).T
        top, left = int(rows.min()), int(columns.min())
        box = top, left, int(rows.max()) + 1, int(columns.max()) + 1
        patch = np.full((box[2] - top, box[3] - left), background)
        patch[rows - top, columns - left] = whole[rows, columns]
        colours = sorted(set(whole[rows, columns].tolist()))
        objects.append(Object(cells, colours, len(cells), box, patch))
    return objects


def same_shape(a: Object, b: Object, turned: bool = False) -> bool:
    """Whether they differ only in place and colour, or with `turned` also by a turn or mirror."""

    def outline(thing: Object) -> Grid:
        return as_grid(np.isin(thing.patch, thing.colours))

    views = [np.rot90(view, k) for view in (outline(b), outline(b).T) for k in range(4)]
    return any(np.array_equal(outline(a), view) for view in views[: 8 if turned else 1])


def flood_fill(grid: ArrayLike, start: Cell, colour: int, diagonal: bool = False) -> Grid:
    """Paints the patch of one colour that holds the cell (row, column)."""
    result = as_grid(grid)
    for cell in _region(result, start, diagonal):
        result[cell] = colour
    return result


def fill_enclosed(grid: ArrayLike, colour: int, background: int = 0) -> Grid:
    """Paints the background that has no way to the border through the sides of cells."""
    result = as_grid(grid)
    outside = flood_fill(np.pad(result, 1, constant_values=background), (0, 0), -1)
    result[outside[1:-1, 1:-1] == background] = colour
    return result
