//! Rules that look at objects: cells other than black that are joined by their sides.

use std::cmp::Reverse;
use std::collections::HashSet;

use arc_data::puzzles::{Grid, MAX_SIDE};

use super::rules::{Cell, clear_winner, neighbours, repaint};

/// The connected regions of the cells whose colour belongs.
fn regions(g: &Grid, belongs: fn(u8) -> bool) -> Vec<Vec<Cell>> {
    let (mut regions, mut seen) = (Vec::new(), HashSet::new());
    let mut claim = |&(r, c): &Cell| belongs(g.at(r, c)) && seen.insert((r, c));
    for start in (0..g.cells().len()).map(|at| (at / g.width(), at % g.width())) {
        let (mut region, mut done) = (Vec::from_iter(Some(start).filter(&mut claim)), 0);
        while let Some(&cell) = region.get(done) {
            region.extend(neighbours(g, cell, false).filter(&mut claim));
            done += 1;
        }
        regions.extend((done > 0).then_some(region));
    }
    regions
}

fn objects(g: &Grid) -> Vec<Vec<Cell>> {
    regions(g, |colour| colour != 0)
}

/// The smallest rectangle around the cells.
fn cut_out(g: &Grid, cells: &[Cell]) -> Option<Grid> {
    let (rows, columns) = (cells.iter().map(|cell| cell.0), cells.iter().map(|cell| cell.1));
    let (top, left) = (rows.clone().min()?, columns.clone().min()?);
    let (height, width) = (rows.max()? + 1 - top, columns.max()? + 1 - left);
    Some(Grid::from_fn(height, width, |r, c| g.at(top + r, left + c)))
}

fn paint(g: &Grid, cells: &[Cell], colour: u8) -> Grid {
    repaint(g, |r, c| if cells.contains(&(r, c)) { colour } else { g.at(r, c) })
}

pub(super) fn crop(g: &Grid) -> Option<Grid> {
    cut_out(g, &objects(g).concat())
}

pub(super) fn largest(g: &Grid) -> Option<Grid> {
    cut_out(g, &clear_winner(objects(g), Vec::len)?)
}

pub(super) fn smallest(g: &Grid) -> Option<Grid> {
    cut_out(g, &clear_winner(objects(g), |cells| Reverse(cells.len()))?)
}

pub(super) fn mark_largest(g: &Grid, ink: u8) -> Option<Grid> {
    Some(paint(g, &clear_winner(objects(g), Vec::len)?, ink))
}

pub(super) fn denoise(g: &Grid) -> Grid {
    let lone = objects(g).into_iter().filter(|cells| cells.len() == 1);
    paint(g, &lone.flatten().collect::<Vec<_>>(), 0)
}

/// A diagonal with a cell for each object.
pub(super) fn count(g: &Grid, ink: u8) -> Option<Grid> {
    let n = objects(g).len();
    (1..=MAX_SIDE).contains(&n).then(|| Grid::from_fn(n, n, |r, c| if r == c { ink } else { 0 }))
}

pub(super) fn fill_enclosed(g: &Grid, ink: u8) -> Grid {
    let is_inner = |cell: &Cell| neighbours(g, *cell, false).count() == 4;
    let holes = regions(g, |colour| colour == 0).into_iter().filter(|it| it.iter().all(is_inner));
    paint(g, &holes.flatten().collect::<Vec<_>>(), ink)
}

/// Each object falls as a whole, until it rests on the floor or on another.
pub(super) fn settle(g: &Grid) -> Grid {
    let (mut now, mut all) = (g.clone(), objects(g));
    loop {
        let can_fall = |cells: &&mut Vec<Cell>| {
            cells.iter().all(|&(r, c)| {
                r + 1 < now.height() && (now.at(r + 1, c) == 0 || cells.contains(&(r + 1, c)))
            })
        };
        let Some(cells) = all.iter_mut().find(can_fall) else { return now };
        let rest = paint(&now, cells, 0);
        cells.iter_mut().for_each(|cell| cell.0 += 1);
        let lowered = |r, c| if cells.contains(&(r, c)) { now.at(r - 1, c) } else { rest.at(r, c) };
        now = repaint(g, lowered);
    }
}
