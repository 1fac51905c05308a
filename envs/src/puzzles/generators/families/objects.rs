//! The families' rules that work on objects. An object is a set of cells of any colours but black
//! that are joined by their sides.

use std::cmp::Reverse;
use std::collections::HashSet;

use arc_data::puzzles::{Grid, MAX_SIDE};

use super::rules::{BLACK, Cell, clear_winner, paint, repaint, side_neighbours};

/// The connected regions of the cells whose colour satisfies `belongs`, in reading order.
fn regions(grid: &Grid, belongs: fn(u8) -> bool) -> Vec<Vec<Cell>> {
    let mut visited = HashSet::new();
    // True the first time that it is called for a cell which belongs to some region.
    let mut claim =
        |(row, column): Cell| belongs(grid.at(row, column)) && visited.insert((row, column));

    let mut regions = Vec::new();
    for index in 0..grid.cells().len() {
        let start = (index / grid.width(), index % grid.width());
        if !claim(start) {
            continue;
        }
        // A breadth-first flood fill, in which `region` is also the queue.
        let mut region = vec![start];
        let mut expanded = 0;
        while let Some(&cell) = region.get(expanded) {
            for neighbour in side_neighbours(grid, cell) {
                if claim(neighbour) {
                    region.push(neighbour);
                }
            }
            expanded += 1;
        }
        regions.push(region);
    }
    regions
}

fn objects(grid: &Grid) -> Vec<Vec<Cell>> {
    regions(grid, |colour| colour != BLACK)
}

/// The part of the grid inside the cells' bounding box.
fn cut_out(grid: &Grid, cells: &[Cell]) -> Option<Grid> {
    let rows = || cells.iter().map(|&(row, _)| row);
    let columns = || cells.iter().map(|&(_, column)| column);
    let top = rows().min()?;
    let left = columns().min()?;
    let height = rows().max()? + 1 - top;
    let width = columns().max()? + 1 - left;
    Some(Grid::from_fn(height, width, |row, column| grid.at(top + row, left + column)))
}

/// Removes the black margin around all objects.
pub(super) fn crop(grid: &Grid) -> Option<Grid> {
    cut_out(grid, &objects(grid).concat())
}

/// Cuts out the object with the most cells.
pub(super) fn largest(grid: &Grid) -> Option<Grid> {
    let object = clear_winner(objects(grid), Vec::len)?;
    cut_out(grid, &object)
}

/// Cuts out the object with the fewest cells.
pub(super) fn smallest(grid: &Grid) -> Option<Grid> {
    let object = clear_winner(objects(grid), |cells| Reverse(cells.len()))?;
    cut_out(grid, &object)
}

/// Paints the object with the most cells.
pub(super) fn mark_largest(grid: &Grid, ink: u8) -> Option<Grid> {
    let object = clear_winner(objects(grid), Vec::len)?;
    Some(paint(grid, &object, ink))
}

/// Erases the objects that consist of a single cell.
pub(super) fn denoise(grid: &Grid) -> Grid {
    let lone_cells: Vec<Cell> =
        objects(grid).into_iter().filter(|cells| cells.len() == 1).flatten().collect();
    paint(grid, &lone_cells, BLACK)
}

/// Draws a diagonal with one cell for each object.
pub(super) fn count(grid: &Grid, ink: u8) -> Option<Grid> {
    let side = objects(grid).len();
    if !(1..=MAX_SIDE).contains(&side) {
        return None;
    }
    Some(Grid::from_fn(side, side, |row, column| if row == column { ink } else { BLACK }))
}

/// Paints the black regions that do not reach the grid's edge.
pub(super) fn fill_enclosed(grid: &Grid, ink: u8) -> Grid {
    let is_off_edge = |cell: &Cell| side_neighbours(grid, *cell).count() == 4;
    let enclosed_cells: Vec<Cell> = regions(grid, |colour| colour == BLACK)
        .into_iter()
        .filter(|region| region.iter().all(is_off_edge))
        .flatten()
        .collect();
    paint(grid, &enclosed_cells, ink)
}

/// Lets each object fall as a whole, until it rests on the floor or on another object.
pub(super) fn settle(start: &Grid) -> Grid {
    let mut grid = start.clone();
    let mut objects = objects(start);
    while let Some(object) = objects.iter_mut().find(|object| can_fall(&grid, object)) {
        let without_object = paint(&grid, object, BLACK);
        for (row, _) in object.iter_mut() {
            *row += 1;
        }
        grid = repaint(start, |row, column| {
            if object.contains(&(row, column)) {
                grid.at(row - 1, column)
            } else {
                without_object.at(row, column)
            }
        });
    }
    grid
}

fn can_fall(grid: &Grid, object: &[Cell]) -> bool {
    object.iter().all(|&(row, column)| {
        let below = row + 1;
        below < grid.height()
            && (grid.at(below, column) == BLACK || object.contains(&(below, column)))
    })
}
