//! Generates random puzzles from the built-in families.

use std::ops::RangeInclusive;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input};
use arc_data::puzzles::{Grid, MAX_SIDE, Pair, Puzzle, PuzzleTask};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::puzzles::generators::fairness::is_fair;
use crate::puzzles::generators::families::{Family, Rule, Size, Sketch};

pub const MIN_INPUT_SIDE: usize = 2;
/// Half of a grid's longest side, because some families double a side.
pub const MAX_INPUT_SIDE: usize = MAX_SIDE / 2;
/// The most puzzles that can be generated at once, since all of them are held in memory.
pub const MOST_PUZZLES: usize = 1_000_000;

/// Which puzzles to generate. Each puzzle depends only on the seed, `max_side`, its family and its
/// number.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Generation {
    /// The families to cycle through. By default, all families that `grades` and `max_side` allow.
    pub families: Vec<String>,
    /// Restricts the families to these grades of difficulty, from 1 to 3.
    pub grades: Vec<u8>,
    /// How many puzzles to make.
    #[default = 100]
    pub count: usize,
    /// The longest side of an input.
    #[default = 10]
    pub max_side: usize,
    /// A different seed gives different puzzles, with different ids.
    pub seed: u64,
}

impl Generation {
    /// The families that will be used. Naming a family that `grades` or `max_side` excludes is an
    /// error.
    pub fn chosen(&self) -> Result<Vec<Family>> {
        check_range("count", self.count, 1..=MOST_PUZZLES)?;
        check_range("max_side", self.max_side, MIN_INPUT_SIDE..=MAX_INPUT_SIDE)?;
        for &grade in &self.grades {
            check_range("grade", grade.into(), 1..=3)?;
        }

        let families: Vec<Family> = if self.families.is_empty() {
            Family::ALL.iter().copied().filter(|family| self.allows(family)).collect()
        } else {
            self.families.iter().map(|name| Family::named(name)).collect::<Result<_>>()?
        };

        let hint = "raise the longest side, or change the grades";
        if let Some(excluded) = families.iter().find(|family| !self.allows(family)) {
            let Family { name, grade, least_side, .. } = excluded;
            let message = format!("`{name}` has grade {grade}, and needs sides of {least_side}");
            return Err(bad_input(message, hint));
        }
        if families.is_empty() {
            let message = format!("no family of that grade fits sides of {}", self.max_side);
            return Err(bad_input(message, hint));
        }
        Ok(families)
    }

    /// Generates the puzzles. Each id has the form `FAMILY-SEED-NUMBER`.
    pub fn tasks(&self) -> Result<Vec<PuzzleTask>> {
        let families = self.chosen()?;
        let task = |number: usize| self.task(&families[number % families.len()], number);
        Ok((0..self.count).into_par_iter().map(task).collect())
    }

    fn allows(&self, family: &Family) -> bool {
        family.least_side <= self.max_side
            && (self.grades.is_empty() || self.grades.contains(&family.grade))
    }

    /// Draws puzzles until one is fair.
    fn task(&self, family: &Family, number: usize) -> PuzzleTask {
        let id = format!("{}-{}-{number}", family.name, self.seed);
        let mut rng = ChaCha8Rng::seed_from_u64(Fingerprint::default().add(&id).number());
        loop {
            let mut train = draw_pairs(family, self.max_side, &mut rng);
            let test = train.remove(0);
            if is_fair(&train, &test, family) {
                let puzzle = Puzzle { train, test_inputs: vec![test.input] };
                return PuzzleTask { id, puzzle, answers: vec![test.output] };
            }
        }
    }
}

fn check_range(name: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let hint = format!("choose a value from {} to {}", range.start(), range.end());
    Err(bad_input(format!("generated puzzles cannot have a `{name}` of {value}"), hint))
}

/// Draws three to five pairs that follow one rule.
fn draw_pairs(family: &Family, max_side: usize, rng: &mut ChaCha8Rng) -> Vec<Pair> {
    let sizes = InputSizes::random(family, max_side, rng);
    let mut colours: Vec<u8> = (0..10).collect();
    colours.shuffle(rng);
    let colour_table = colours.clone();
    let ink = if colours[0] == 0 { colours[1] } else { colours[0] };

    let mut pairs = Vec::new();
    for _ in 0..rng.random_range(3..=5) {
        let pair = match family.rule {
            Rule::Fixed(rule) => {
                colours.shuffle(rng);
                let input = noise(&colours, &sizes, rng);
                Pair { output: rule(&input), input }
            }
            // All inputs use the same colours, so that the examples can show what each colour
            // becomes.
            Rule::Recolour => {
                let input = noise(&colours, &sizes, rng);
                let new_colour = |row, column| colour_table[usize::from(input.at(row, column))];
                Pair { output: Grid::from_fn(input.height(), input.width(), new_colour), input }
            }
            Rule::Scene(draw_input, transform) => loop {
                let size = sizes.draw(rng);
                let input = draw_input(Sketch::new(size, ink, rng));
                if let Some(output) = transform(&input, ink).filter(|output| *output != input) {
                    break Pair { input, output };
                }
            },
        };
        pairs.push(pair);
    }
    pairs
}

/// A grid of random cells in the first two to four of `colours`.
fn noise(colours: &[u8], sizes: &InputSizes, rng: &mut ChaCha8Rng) -> Grid {
    let palette = &colours[..rng.random_range(2..=4)];
    let size = sizes.draw(rng);
    Grid::from_fn(size.height, size.width, |_, _| palette[rng.random_range(0..palette.len())])
}

/// The sizes that the inputs of one puzzle can have.
struct InputSizes {
    sides: RangeInclusive<usize>,
    is_square: bool,
    /// The size of every input, if the puzzle's inputs all have the same size.
    shared: Option<Size>,
}

impl InputSizes {
    fn random(family: &Family, max_side: usize, rng: &mut ChaCha8Rng) -> Self {
        let is_square = family.needs_squares() || rng.random_bool(0.7);
        let mut sizes = Self { sides: family.least_side..=max_side, is_square, shared: None };
        if rng.random_bool(0.7) {
            sizes.shared = Some(sizes.draw(rng));
        }
        sizes
    }

    fn draw(&self, rng: &mut ChaCha8Rng) -> Size {
        if let Some(size) = self.shared {
            return size;
        }
        let height = rng.random_range(self.sides.clone());
        let width = if self.is_square { height } else { rng.random_range(self.sides.clone()) };
        Size { height, width }
    }
}
