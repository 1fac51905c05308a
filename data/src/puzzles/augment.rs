//! Augmented copies of a task: turned, mirrored, recoloured and reordered.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::files::Fingerprint;
use crate::puzzles::grid::Grid;
use crate::puzzles::task::{Pair, Problem, Puzzle};

/// One of the eight ways to turn or mirror a grid, and a new colour for each colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Augmentation {
    /// Whether it is mirrored from left to right first.
    pub mirrored: bool,
    /// The right angles by which it is turned anticlockwise.
    pub quarters: usize,
    /// What each colour becomes. A permutation of 0 to 9.
    pub colours: [u8; 10],
}

impl Augmentation {
    /// The eight symmetries, with the colours as they are. The first changes nothing.
    pub fn symmetries() -> [Self; 8] {
        let colours = std::array::from_fn(|colour| colour as u8);
        std::array::from_fn(|n| Self { mirrored: n >= 4, quarters: n % 4, colours })
    }

    pub fn grid(&self, grid: &Grid) -> Grid {
        let (mut height, mut width) = (grid.height(), grid.width());
        let (last_row, last_column) = (height - 1, width - 1);
        if self.quarters % 2 == 1 {
            (height, width) = (width, height);
        }
        Grid::from_fn(height, width, |r, c| {
            let (row, column) = match self.quarters % 4 {
                0 => (r, c),
                1 => (c, last_column - r),
                2 => (last_row - r, last_column - c),
                _ => (last_row - c, r),
            };
            let column = if self.mirrored { last_column - column } else { column };
            self.colours[usize::from(grid.at(row, column))]
        })
    }

    /// The one that undoes it.
    pub fn inverse(&self) -> Self {
        let mut colours = [0; 10];
        (0..).zip(self.colours).for_each(|(old, new)| colours[usize::from(new)] = old);
        // A mirror and any turn together are a reflection, which is its own inverse.
        let quarters = if self.mirrored { self.quarters } else { 4 - self.quarters % 4 } % 4;
        Self { mirrored: self.mirrored, quarters, colours }
    }

    /// Applies it to every grid of a task. The id stays.
    pub fn task(&self, task: &Problem) -> Problem {
        let all = |grids: &Vec<Grid>| grids.iter().map(|grid| self.grid(grid)).collect();
        let pair =
            |pair: &Pair| Pair { input: self.grid(&pair.input), output: self.grid(&pair.output) };
        let train = task.puzzle.train.iter().map(pair).collect();
        let puzzle = Puzzle { train, test_inputs: all(&task.puzzle.test_inputs) };
        Problem { id: task.id.clone(), puzzle, answers: task.answers.as_ref().map(all) }
    }
}

/// What is drawn at random for a copy of a task, beside its symmetry.
#[derive(Clone, Copy, Debug)]
pub struct Variation {
    /// The colours from this one up are permuted. Many tasks take 0 as their background.
    pub first_recoloured: usize,
    pub reorder: bool,
}

impl Default for Variation {
    fn default() -> Self {
        Self { first_recoloured: 1, reorder: true }
    }
}

impl Variation {
    /// The copy of that number, which takes the symmetries in turn. Its id ends in `+number`.
    pub fn copy(&self, task: &Problem, number: usize, seed: u64) -> Problem {
        let (id, augmentation, mut random) = self.draw(&task.id, number, seed);
        let mut copy = augmentation.task(task);
        if self.reorder {
            copy.puzzle.train.shuffle(&mut random);
        }
        Problem { id, ..copy }
    }

    /// What [`Variation::copy`] does to the grids of the task with that id.
    pub fn augmentation(&self, id: &str, number: usize, seed: u64) -> Augmentation {
        self.draw(id, number, seed).1
    }

    fn draw(&self, id: &str, number: usize, seed: u64) -> (String, Augmentation, ChaCha8Rng) {
        let id = format!("{id}+{number}");
        let seed = Fingerprint::default().add(seed.to_le_bytes()).add(&id).number();
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut augmentation = Augmentation::symmetries()[number % 8];
        augmentation.colours[self.first_recoloured..].shuffle(&mut random);
        (id, augmentation, random)
    }
}

/// The id of the task that a [`Variation::copy`] was made from. Any other id stays as it is.
pub fn original_id(id: &str) -> &str {
    match id.rsplit_once('+') {
        Some((original, number)) if number.parse::<usize>().is_ok() => original_id(original),
        _ => id,
    }
}

#[cfg(test)]
mod tests {
    use super::{Augmentation, Grid, Problem, Puzzle, Variation};

    #[test]
    fn a_symmetry_is_a_mirror_and_then_turns() {
        let grid = Grid::from_fn(2, 3, |r, c| (3 * r + c) as u8);
        for symmetry in Augmentation::symmetries() {
            let start = if symmetry.mirrored { grid.flip_lr() } else { grid.clone() };
            assert_eq!(symmetry.grid(&grid), start.rotate(symmetry.quarters));
        }
    }

    #[test]
    fn every_copy_is_turned_back_by_the_inverse_of_its_augmentation() {
        let grid = Grid::from_fn(2, 5, |r, c| (5 * r + c) as u8);
        let puzzle = Puzzle { train: Vec::new(), test_inputs: vec![grid.clone()] };
        let (task, variation) =
            (Problem { id: "t".into(), puzzle, answers: None }, Variation::default());
        for number in 0..24 {
            let shown = &variation.copy(&task, number, 7).puzzle.test_inputs[0];
            assert_ne!(*shown, grid);
            assert_eq!(variation.augmentation("t", number, 7).inverse().grid(shown), grid);
        }
    }
}
