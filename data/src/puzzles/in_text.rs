//! Finds the puzzle that a prompt shows, in any spelling that lists a grid's cells row by row.

use std::collections::{BTreeSet, HashMap};

use crate::puzzles::grid::Grid;
use crate::puzzles::task::Problem;

/// A puzzle is looked up by so many cells in a row.
const WINDOW: usize = 9;
/// A puzzle with fewer cells could be in a prompt by chance.
const FEWEST_CELLS: usize = 36;
/// So could one with fewer than this, in a prompt that has many more digits than the puzzle has cells.
const SURE_CELLS: usize = 200;

#[derive(Default)]
pub struct TextIndex {
    /// Each puzzle's id, and the digits of each grid of its examples.
    puzzles: Vec<(String, Vec<String>)>,
    by_window: HashMap<Vec<u8>, Vec<usize>>,
}

impl TextIndex {
    pub fn add(&mut self, task: &Problem) {
        let digits =
            |grid: &Grid| grid.cells().iter().map(|cell| char::from(b'0' + cell)).collect();
        let grids = task.puzzle.train.iter().flat_map(|pair| [&pair.input, &pair.output]);
        let grids: Vec<String> = grids.map(digits).collect();
        let changes = |window: &&[u8]| window.windows(2).filter(|pair| pair[0] != pair[1]).count();
        let windows = grids.iter().flat_map(|grid| grid.as_bytes().windows(WINDOW));
        let Some(window) = windows.max_by_key(changes).filter(|_| cells(&grids) >= FEWEST_CELLS)
        else {
            return;
        };
        self.by_window.entry(window.to_vec()).or_default().push(self.puzzles.len());
        self.puzzles.push((task.id.clone(), grids));
    }

    /// The id of a puzzle whose examples are all in the text.
    pub fn find(&self, text: &str) -> Option<&String> {
        let digits: String = text.chars().filter(char::is_ascii_digit).collect();
        let windows = digits.as_bytes().windows(WINDOW);
        let candidates: BTreeSet<_> =
            windows.filter_map(|it| self.by_window.get(it)).flatten().collect();
        let is_shown = |grids: &[String]| {
            let cells = cells(grids);
            (cells >= SURE_CELLS || digits.len() <= 3 * cells + 50)
                && grids.iter().all(|grid| digits.contains(grid))
        };
        let mut candidates = candidates.into_iter().map(|&place| &self.puzzles[place]);
        candidates.find(|(_, grids)| is_shown(grids)).map(|(id, _)| id)
    }
}

fn cells(grids: &[String]) -> usize {
    grids.iter().map(String::len).sum()
}
