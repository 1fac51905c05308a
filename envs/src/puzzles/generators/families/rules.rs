//! Rules that look at cells, rows and columns. Black is the background.

use arc_data::puzzles::{Grid, MAX_SIDE};

pub(super) type Cell = (usize, usize);

/// The cells that share a side with this one, or with `corners` also a corner.
pub(super) fn neighbours(g: &Grid, (r, c): Cell, corners: bool) -> impl Iterator<Item = Cell> {
    let columns = c.saturating_sub(1)..g.width().min(c + 2);
    let rows = r.saturating_sub(1)..g.height().min(r + 2);
    rows.flat_map(move |row| columns.clone().map(move |column| (row, column))).filter(
        move |&(row, column)| (row, column) != (r, c) && (corners || row == r || column == c),
    )
}

pub(super) fn repaint(g: &Grid, colour: impl FnMut(usize, usize) -> u8) -> Grid {
    Grid::from_fn(g.height(), g.width(), colour)
}

pub(super) fn beside(left: &Grid, right: &Grid) -> Grid {
    let edge = left.width();
    let colour = |r, c| if c < edge { left.at(r, c) } else { right.at(r, c - edge) };
    Grid::from_fn(left.height(), edge + right.width(), colour)
}

pub(super) fn above(top: &Grid, bottom: &Grid) -> Grid {
    beside(&top.transpose(), &bottom.transpose()).transpose()
}

pub(super) fn mirror_right(g: &Grid) -> Grid {
    beside(g, &g.flip_lr())
}

pub(super) fn upscale(g: &Grid) -> Grid {
    Grid::from_fn(2 * g.height(), 2 * g.width(), |r, c| g.at(r / 2, c / 2))
}

/// A copy of the grid in place of each of its coloured cells.
pub(super) fn self_tile(g: &Grid) -> Option<Grid> {
    let (h, w) = (g.height(), g.width());
    let colour = |r, c| if g.at(r / h, c / w) == 0 { 0 } else { g.at(r % h, c % w) };
    (h.max(w).pow(2) <= MAX_SIDE).then(|| Grid::from_fn(h * h, w * w, colour))
}

/// Cells fall towards the side that is at the bottom after so many turns to the left.
pub(super) fn fall(g: &Grid, quarters: usize) -> Grid {
    let turned = g.rotate(quarters);
    let fallen = repaint(&turned, |r, c| {
        let from_below = (0..turned.height()).rev().map(|row| turned.at(row, c));
        from_below.filter(|&colour| colour != 0).nth(turned.height() - 1 - r).unwrap_or(0)
    });
    fallen.rotate(4 - quarters)
}

pub(super) fn complete_mirror(g: &Grid) -> Grid {
    repaint(g, |r, c| if g.at(r, c) == 0 { g.at(r, g.width() - 1 - c) } else { g.at(r, c) })
}

/// Restores black cells from their mirror images across both middle lines.
pub(super) fn repair_symmetry(g: &Grid) -> Option<Grid> {
    let whole = complete_mirror(&complete_mirror(g).transpose()).transpose();
    (!whole.cells().contains(&0)).then_some(whole)
}

pub(super) fn outline(g: &Grid, ink: u8) -> Grid {
    let touches = |r, c| neighbours(g, (r, c), true).any(|(r, c)| g.at(r, c) != 0);
    repaint(g, |r, c| if g.at(r, c) == 0 && touches(r, c) { ink } else { g.at(r, c) })
}

pub(super) fn hollow(g: &Grid) -> Grid {
    let around = |r, c| neighbours(g, (r, c), true).filter(|&(r, c)| g.at(r, c) != 0).count();
    repaint(g, |r, c| if around(r, c) == 8 { 0 } else { g.at(r, c) })
}

/// Fills the gaps between cells of one colour in a row.
pub(super) fn join_dots(g: &Grid) -> Grid {
    repaint(g, |r, c| {
        let coloured = |column| Some(g.at(r, column)).filter(|&colour| colour != 0);
        let (left, right) = ((0..=c).rev().find_map(coloured), (c..g.width()).find_map(coloured));
        left.filter(|_| left == right).unwrap_or(0)
    })
}

/// The coloured cells in one row.
pub(super) fn count_cells(g: &Grid) -> Option<Grid> {
    let cells: Vec<u8> = g.cells().iter().copied().filter(|&colour| colour != 0).collect();
    (1..=MAX_SIDE).contains(&cells.len()).then(|| Grid::from_fn(1, cells.len(), |_, c| cells[c]))
}

pub(super) fn commonest_colour(g: &Grid) -> Option<Grid> {
    let count = |colour: &u8| g.cells().iter().filter(|&cell| cell == colour).count();
    let colour = clear_winner((0..10).collect(), count)?;
    Some(repaint(g, |_, _| colour))
}

/// The one with the greatest key. `None` if there is a tie, or nothing to compare it with.
pub(super) fn clear_winner<T, K: Ord>(mut all: Vec<T>, key: impl Fn(&T) -> K) -> Option<T> {
    all.sort_by_key(&key);
    let winner = all.pop()?;
    (key(all.last()?) < key(&winner)).then_some(winner)
}
