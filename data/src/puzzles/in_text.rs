//! Finds the known puzzle that a prompt shows, in any notation that lists a grid's cells row by
//! row.
//!
//! All characters except digits are dropped from the prompt. A puzzle is found if the digits of
//! each of its example grids occur in the rest.

use std::collections::{BTreeSet, HashMap};

use crate::puzzles::grid::Grid;
use crate::puzzles::task::Problem;

/// Each puzzle is indexed by one window of this many consecutive cells.
const WINDOW: usize = 9;
/// A puzzle with fewer cells than this is not indexed, because it could match a prompt by chance.
const MIN_CELLS: usize = 36;
/// A puzzle with fewer cells than this could still match by chance, if the prompt has many more
/// digits than the puzzle has cells.
const MIN_CELLS_IN_LONG_TEXT: usize = 200;

/// A set of puzzles, indexed so that they can be searched for in text.
#[derive(Default)]
pub struct TextIndex {
    puzzles: Vec<IndexedPuzzle>,
    /// For each window of digits, the positions in `puzzles` of the puzzles indexed by that window.
    by_window: HashMap<Vec<u8>, Vec<usize>>,
}

struct IndexedPuzzle {
    id: String,
    /// The cells of each input and output of the train pairs, as a string of digits.
    grids: Vec<String>,
}

impl TextIndex {
    /// Adds a task, unless its examples are too small to be recognised reliably.
    pub fn add(&mut self, task: &Problem) {
        let grids = task.puzzle.train.iter().flat_map(|pair| [&pair.input, &pair.output]);
        let puzzle = IndexedPuzzle { id: task.id.clone(), grids: grids.map(digits_of).collect() };
        if puzzle.cell_count() < MIN_CELLS {
            return;
        }
        let Some(window) = puzzle.most_varied_window() else { return };

        self.by_window.entry(window.to_vec()).or_default().push(self.puzzles.len());
        self.puzzles.push(puzzle);
    }

    /// The id of the first puzzle whose examples all occur in `text`.
    pub fn find(&self, text: &str) -> Option<&String> {
        let digits: String = text.chars().filter(char::is_ascii_digit).collect();

        let mut candidates: BTreeSet<usize> = BTreeSet::new();
        for window in digits.as_bytes().windows(WINDOW) {
            if let Some(positions) = self.by_window.get(window) {
                candidates.extend(positions);
            }
        }

        candidates
            .into_iter()
            .map(|position| &self.puzzles[position])
            .find(|puzzle| puzzle.occurs_in(&digits))
            .map(|puzzle| &puzzle.id)
    }
}

impl IndexedPuzzle {
    fn cell_count(&self) -> usize {
        self.grids.iter().map(String::len).sum()
    }

    /// The window with the most changes of colour, which few other puzzles are likely to contain.
    fn most_varied_window(&self) -> Option<&[u8]> {
        let colour_changes =
            |window: &&[u8]| window.windows(2).filter(|cells| cells[0] != cells[1]).count();
        let windows = self.grids.iter().flat_map(|grid| grid.as_bytes().windows(WINDOW));
        windows.max_by_key(colour_changes)
    }

    fn occurs_in(&self, digits: &str) -> bool {
        let cells = self.cell_count();
        let is_long_text = digits.len() > 3 * cells + 50;
        if is_long_text && cells < MIN_CELLS_IN_LONG_TEXT {
            return false;
        }
        self.grids.iter().all(|grid| digits.contains(grid))
    }
}

fn digits_of(grid: &Grid) -> String {
    grid.cells().iter().map(|cell| char::from(b'0' + cell)).collect()
}
