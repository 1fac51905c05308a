//! The families' rules that work on cells, rows and columns. Black is the background.

use arc_data::puzzles::{Grid, MAX_SIDE};

pub(super) const BLACK: u8 = 0;

/// A row and a column.
pub(super) type Cell = (usize, usize);

/// A side of a grid.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Bottom,
    Left,
    Top,
    Right,
}

/// The up to eight cells that share a side or a corner with `cell`.
pub(super) fn neighbours(grid: &Grid, cell: Cell) -> impl Iterator<Item = Cell> {
    let (row, column) = cell;
    let rows = row.saturating_sub(1)..grid.height().min(row + 2);
    let columns = column.saturating_sub(1)..grid.width().min(column + 2);
    let block = rows.flat_map(move |row| columns.clone().map(move |column| (row, column)));
    block.filter(move |&other| other != cell)
}

/// The up to four cells that share a side with `cell`.
pub(super) fn side_neighbours(grid: &Grid, cell: Cell) -> impl Iterator<Item = Cell> {
    neighbours(grid, cell).filter(move |&(row, column)| row == cell.0 || column == cell.1)
}

/// A grid of the same size as `grid`, with the colours that `colour_at` gives for each row and
/// column.
pub(super) fn repaint(grid: &Grid, colour_at: impl FnMut(usize, usize) -> u8) -> Grid {
    Grid::from_fn(grid.height(), grid.width(), colour_at)
}

pub(super) fn paint(grid: &Grid, cells: &[Cell], colour: u8) -> Grid {
    repaint(
        grid,
        |row, column| if cells.contains(&(row, column)) { colour } else { grid.at(row, column) },
    )
}

pub(super) fn beside(left: &Grid, right: &Grid) -> Grid {
    let seam = left.width();
    Grid::from_fn(left.height(), seam + right.width(), |row, column| {
        if column < seam { left.at(row, column) } else { right.at(row, column - seam) }
    })
}

pub(super) fn above(top: &Grid, bottom: &Grid) -> Grid {
    beside(&top.transpose(), &bottom.transpose()).transpose()
}

pub(super) fn mirror_right(grid: &Grid) -> Grid {
    beside(grid, &grid.flip_lr())
}

pub(super) fn mirror_both(grid: &Grid) -> Grid {
    let top = mirror_right(grid);
    above(&top, &top.flip_ud())
}

/// Arranges four copies of a square grid clockwise, each turned a quarter further to the right.
pub(super) fn pinwheel(grid: &Grid) -> Grid {
    let top = beside(grid, &grid.rotate(3));
    let bottom = beside(&grid.rotate(1), &grid.rotate(2));
    above(&top, &bottom)
}

pub(super) fn upscale(grid: &Grid) -> Grid {
    Grid::from_fn(2 * grid.height(), 2 * grid.width(), |row, column| grid.at(row / 2, column / 2))
}

/// Replaces each coloured cell with a copy of the whole grid.
pub(super) fn self_tile(grid: &Grid) -> Option<Grid> {
    let height = grid.height();
    let width = grid.width();
    if height.max(width).pow(2) > MAX_SIDE {
        return None;
    }
    Some(Grid::from_fn(height * height, width * width, |row, column| {
        let has_copy = grid.at(row / height, column / width) != BLACK;
        if has_copy { grid.at(row % height, column % width) } else { BLACK }
    }))
}

/// Lets every coloured cell fall towards one side.
pub(super) fn fall(grid: &Grid, towards: Side) -> Grid {
    // The quarter turns to the left that bring this side to the bottom.
    let turns = match towards {
        Side::Bottom => 0,
        Side::Left => 1,
        Side::Top => 2,
        Side::Right => 3,
    };
    let turned = grid.rotate(turns);
    let height = turned.height();
    let fallen = repaint(&turned, |row, column| {
        let bottom_up = (0..height).rev().map(|row| turned.at(row, column));
        let mut pile = bottom_up.filter(|&colour| colour != BLACK);
        pile.nth(height - 1 - row).unwrap_or(BLACK)
    });
    fallen.rotate(4 - turns)
}

/// Fills each black cell from its mirror image across the vertical middle line.
pub(super) fn complete_mirror(grid: &Grid) -> Grid {
    repaint(grid, |row, column| match grid.at(row, column) {
        BLACK => grid.at(row, grid.width() - 1 - column),
        colour => colour,
    })
}

/// Fills black cells from their mirror images across both middle lines. `None` if a black cell
/// remains.
pub(super) fn repair_symmetry(grid: &Grid) -> Option<Grid> {
    let mirrored_sideways = complete_mirror(grid);
    let repaired = complete_mirror(&mirrored_sideways.transpose()).transpose();
    (!repaired.cells().contains(&BLACK)).then_some(repaired)
}

fn coloured_neighbours(grid: &Grid, cell: Cell) -> impl Iterator<Item = Cell> {
    neighbours(grid, cell).filter(|&(row, column)| grid.at(row, column) != BLACK)
}

/// Paints the black cells that touch a coloured cell, even at a corner.
pub(super) fn outline(grid: &Grid, ink: u8) -> Grid {
    repaint(grid, |row, column| match grid.at(row, column) {
        BLACK if coloured_neighbours(grid, (row, column)).next().is_some() => ink,
        colour => colour,
    })
}

/// Erases the cells that are completely surrounded by coloured cells.
pub(super) fn hollow(grid: &Grid) -> Grid {
    repaint(grid, |row, column| {
        let is_surrounded = coloured_neighbours(grid, (row, column)).count() == 8;
        if is_surrounded { BLACK } else { grid.at(row, column) }
    })
}

/// Fills each gap in a row that lies between two cells of the same colour.
pub(super) fn join_dots(grid: &Grid) -> Grid {
    repaint(grid, |row, column| {
        let colour_at = |column| Some(grid.at(row, column)).filter(|&colour| colour != BLACK);
        let nearest_left = (0..=column).rev().find_map(colour_at);
        let nearest_right = (column..grid.width()).find_map(colour_at);
        if nearest_left == nearest_right { nearest_left.unwrap_or(BLACK) } else { BLACK }
    })
}

/// Lines up all coloured cells in a single row.
pub(super) fn count_cells(grid: &Grid) -> Option<Grid> {
    let colours: Vec<u8> = grid.cells().iter().copied().filter(|&colour| colour != BLACK).collect();
    if !(1..=MAX_SIDE).contains(&colours.len()) {
        return None;
    }
    Some(Grid::from_fn(1, colours.len(), |_, column| colours[column]))
}

/// Fills the grid with its commonest colour.
pub(super) fn commonest_colour(grid: &Grid) -> Option<Grid> {
    let count = |colour: &u8| grid.cells().iter().filter(|&cell| cell == colour).count();
    let colour = clear_winner((0..10).collect(), count)?;
    Some(repaint(grid, |_, _| colour))
}

/// The item with the greatest key. `None` if there is a tie for it, or if there are fewer than two
/// items.
pub(super) fn clear_winner<T, K: Ord>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> Option<T> {
    items.sort_by_key(&key);
    let winner = items.pop()?;
    let runner_up = items.last()?;
    (key(runner_up) < key(&winner)).then_some(winner)
}
