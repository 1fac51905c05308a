//! Augmented copies of a task: rotated, mirrored, recoloured, and with the examples reordered.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::files::Fingerprint;
use crate::puzzles::grid::Grid;
use crate::puzzles::task::{Pair, Problem, Puzzle};

/// An invertible transformation of grids: one of the eight symmetries of a square, and a
/// permutation of the colours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Augmentation {
    /// Whether the grid is mirrored from left to right before it is rotated.
    pub mirrored: bool,
    /// The number of quarter turns anticlockwise.
    pub quarters: usize,
    /// The new colour for each old colour. This is a permutation of 0 to 9.
    pub colours: [u8; 10],
}

impl Augmentation {
    /// The eight symmetries, without recolouring. The first is the identity.
    pub fn symmetries() -> [Self; 8] {
        let colours = std::array::from_fn(|colour| colour as u8);
        std::array::from_fn(|index| Self { mirrored: index >= 4, quarters: index % 4, colours })
    }

    /// Applies the augmentation to one grid.
    pub fn grid(&self, grid: &Grid) -> Grid {
        let last_row = grid.height() - 1;
        let last_column = grid.width() - 1;

        // Finds the source of a cell of the result by undoing the rotation and then the mirroring.
        let colour_at = |row: usize, column: usize| {
            let (source_row, source_column) = match self.quarters % 4 {
                0 => (row, column),
                1 => (column, last_column - row),
                2 => (last_row - row, last_column - column),
                _ => (last_row - column, row),
            };
            let source_column =
                if self.mirrored { last_column - source_column } else { source_column };
            self.colours[usize::from(grid.at(source_row, source_column))]
        };

        let swaps_sides = self.quarters % 2 == 1;
        if swaps_sides {
            Grid::from_fn(grid.width(), grid.height(), colour_at)
        } else {
            Grid::from_fn(grid.height(), grid.width(), colour_at)
        }
    }

    /// The augmentation that undoes `self`.
    pub fn inverse(&self) -> Self {
        let mut colours = [0; 10];
        for (old, new) in (0..).zip(self.colours) {
            colours[usize::from(new)] = old;
        }

        // Mirroring followed by any rotation is a reflection, and a reflection is its own inverse.
        let quarters = self.quarters % 4;
        let quarters = if self.mirrored { quarters } else { (4 - quarters) % 4 };
        Self { mirrored: self.mirrored, quarters, colours }
    }

    /// Applies the augmentation to every grid of a task. The id stays the same.
    pub fn task(&self, task: &Problem) -> Problem {
        let train = task.puzzle.train.iter().map(|pair| self.pair(pair)).collect();
        let test_inputs = self.grids(&task.puzzle.test_inputs);
        let answers = task.answers.as_ref().map(|answers| self.grids(answers));
        Problem { id: task.id.clone(), puzzle: Puzzle { train, test_inputs }, answers }
    }

    fn pair(&self, pair: &Pair) -> Pair {
        Pair { input: self.grid(&pair.input), output: self.grid(&pair.output) }
    }

    fn grids(&self, grids: &[Grid]) -> Vec<Grid> {
        grids.iter().map(|grid| self.grid(grid)).collect()
    }
}

/// The settings for making numbered, randomly augmented copies of a task.
#[derive(Clone, Copy, Debug)]
pub struct Variation {
    /// The lowest colour that is permuted. The default of 1 keeps colour 0, which is the background
    /// of many tasks.
    pub first_recoloured: usize,
    /// Whether the train pairs are shuffled.
    pub reorder: bool,
}

impl Default for Variation {
    fn default() -> Self {
        Self { first_recoloured: 1, reorder: true }
    }
}

impl Variation {
    /// Makes copy `number` of a task, with the id `<id>+<number>`. Successive numbers cycle through
    /// the eight symmetries. The colours and the order depend only on the copy's id and on `seed`.
    pub fn copy(&self, task: &Problem, number: usize, seed: u64) -> Problem {
        let id = id_of_copy(&task.id, number);
        let mut rng = rng_of_copy(&id, seed);

        let mut copy = self.draw_augmentation(number, &mut rng).task(task);
        if self.reorder {
            copy.puzzle.train.shuffle(&mut rng);
        }
        Problem { id, ..copy }
    }

    /// The augmentation that [`Variation::copy`] applies to the task `id`, given the same `number`
    /// and `seed`.
    pub fn augmentation(&self, id: &str, number: usize, seed: u64) -> Augmentation {
        let mut rng = rng_of_copy(&id_of_copy(id, number), seed);
        self.draw_augmentation(number, &mut rng)
    }

    fn draw_augmentation(&self, number: usize, rng: &mut ChaCha8Rng) -> Augmentation {
        let mut augmentation = Augmentation::symmetries()[number % 8];
        augmentation.colours[self.first_recoloured..].shuffle(rng);
        augmentation
    }
}

fn id_of_copy(id: &str, number: usize) -> String {
    format!("{id}+{number}")
}

fn rng_of_copy(copy_id: &str, seed: u64) -> ChaCha8Rng {
    let copy_seed = Fingerprint::default().add(seed.to_le_bytes()).add(copy_id).number();
    ChaCha8Rng::seed_from_u64(copy_seed)
}

/// Strips every `+<number>` that [`Variation::copy`] appended to an id. Other ids are unchanged.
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
    fn a_symmetry_mirrors_first_and_then_rotates() {
        let grid = Grid::from_fn(2, 3, |row, column| (3 * row + column) as u8);
        for symmetry in Augmentation::symmetries() {
            let start = if symmetry.mirrored { grid.flip_lr() } else { grid.clone() };
            assert_eq!(symmetry.grid(&grid), start.rotate(symmetry.quarters));
        }
    }

    #[test]
    fn every_copy_is_restored_by_the_inverse_of_its_augmentation() {
        let grid = Grid::from_fn(2, 5, |row, column| (5 * row + column) as u8);
        let puzzle = Puzzle { train: Vec::new(), test_inputs: vec![grid.clone()] };
        let task = Problem { id: "t".into(), puzzle, answers: None };
        let variation = Variation::default();

        for number in 0..24 {
            let shown = &variation.copy(&task, number, 7).puzzle.test_inputs[0];
            assert_ne!(*shown, grid);
            assert_eq!(variation.augmentation("t", number, 7).inverse().grid(shown), grid);
        }
    }
}
