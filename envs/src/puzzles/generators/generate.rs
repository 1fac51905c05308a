use std::ops::RangeInclusive;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input};
use arc_data::puzzles::{Grid, MAX_SIDE, Pair, Puzzle, Task};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::puzzles::generators::families::{Family, Rule, Sketch};

pub const MIN_INPUT_SIDE: usize = 2;
/// Some families double a side.
pub const MAX_INPUT_SIDE: usize = MAX_SIDE / 2;
/// All puzzles are held in memory.
pub const MOST_PUZZLES: usize = 1_000_000;

/// Puzzles of the built-in families. Each depends only on the seed, the sizes, its family and
/// its number.
#[derive(Clone, Debug, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Generation {
    /// The families to take in turn. By default, all that `grades` and `max_side` allow.
    pub families: Vec<String>,
    /// Only families of these grades, from 1 to 3.
    pub grades: Vec<u8>,
    /// How many puzzles to make.
    #[default = 100]
    pub count: usize,
    /// The longest side of an input.
    #[default = 10]
    pub max_side: usize,
    /// Another seed gives other puzzles, with other ids.
    pub seed: u64,
}

impl Generation {
    /// The families that are taken. A named one that cannot be is an error.
    pub fn chosen(&self) -> Result<Vec<Family>> {
        within("count", self.count, 1..=MOST_PUZZLES)?;
        within("max_side", self.max_side, MIN_INPUT_SIDE..=MAX_INPUT_SIDE)?;
        self.grades.iter().try_for_each(|&grade| within("grade", grade.into(), 1..=3))?;
        let is_allowed = |family: &Family| {
            family.least_side <= self.max_side
                && (self.grades.is_empty() || self.grades.contains(&family.grade))
        };
        let named = self.families.iter().map(|name| Family::named(name));
        let mut families: Vec<Family> = named.collect::<Result<_>>()?;
        let hint = "raise the longest side, or change the grades";
        if let Some(Family { name, grade, least_side, .. }) =
            families.iter().find(|family| !is_allowed(family))
        {
            let message = format!("`{name}` has grade {grade}, and needs sides of {least_side}");
            return Err(bad_input(message, hint));
        }
        if families.is_empty() {
            families.extend(Family::ALL.iter().copied().filter(is_allowed));
        }
        if families.is_empty() {
            let message = format!("no family of that grade fits sides of {}", self.max_side);
            return Err(bad_input(message, hint));
        }
        Ok(families)
    }

    /// Makes the puzzles. An id names the family, the seed and the number.
    pub fn tasks(&self) -> Result<Vec<Task>> {
        let families = self.chosen()?;
        let task = |number: usize| {
            let family = &families[number % families.len()];
            let id = format!("{}-{}-{number}", family.name, self.seed);
            let mut random = ChaCha8Rng::seed_from_u64(Fingerprint::default().add(&id).number());
            loop {
                let mut train = draw_pairs(family, self.max_side, &mut random);
                let test = train.remove(0);
                if is_fair(&train, &test, family) {
                    let puzzle = Puzzle { train, test_inputs: vec![test.input] };
                    return Task { id, puzzle, answers: vec![test.output] };
                }
            }
        };
        Ok((0..self.count).into_par_iter().map(task).collect())
    }
}

fn within(name: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let hint = format!("choose a value from {} to {}", range.start(), range.end());
    Err(bad_input(format!("generated puzzles cannot have a `{name}` of {value}"), hint))
}

fn draw_pairs(family: &Family, max_side: usize, random: &mut ChaCha8Rng) -> Vec<Pair> {
    let is_square = family.needs_squares() || random.random_bool(0.7);
    let size = |random: &mut ChaCha8Rng| {
        let height = random.random_range(family.least_side..=max_side);
        (height, if is_square { height } else { random.random_range(family.least_side..=max_side) })
    };
    let shared_size = random.random_bool(0.7).then(|| size(random));
    let mut colours: Vec<u8> = (0..10).collect();
    colours.shuffle(random);
    let table = colours.clone();
    let ink = if table[0] == 0 { table[1] } else { table[0] };
    let noise = |colours: &[u8], random: &mut ChaCha8Rng| {
        let palette = &colours[..random.random_range(2..=4)];
        let (height, width) = shared_size.unwrap_or_else(|| size(random));
        Grid::from_fn(height, width, |_, _| palette[random.random_range(0..palette.len())])
    };
    let mut pair = |random: &mut ChaCha8Rng| match family.rule {
        Rule::Fixed(rule) => {
            colours.shuffle(random);
            let input = noise(&colours, random);
            Pair { output: rule(&input), input }
        }
        // It keeps its colours, so that the examples can show what becomes of each.
        Rule::Recolour => {
            let input = noise(&colours, random);
            let recoloured = |r, c| table[usize::from(input.at(r, c))];
            Pair { output: Grid::from_fn(input.height(), input.width(), recoloured), input }
        }
        Rule::Scene(draw, change) => loop {
            let (height, width) = shared_size.unwrap_or_else(|| size(random));
            let input = draw(Sketch::new(height, width, ink, random));
            if let Some(output) = change(&input, ink).filter(|output| *output != input) {
                break Pair { input, output };
            }
        },
    };
    (0..random.random_range(3..=5)).map(|_| pair(random)).collect()
}

/// Whether the examples settle the test output: it is new, and every family that fits them
/// agrees, unless it has a higher grade and so is the worse explanation.
fn is_fair(train: &[Pair], test: &Pair, family: &Family) -> bool {
    let all = || train.iter().chain([test]);
    let is_square = |pair: &Pair| pair.input.height() == pair.input.width();
    let is_harmless = |rule: &dyn Fn(&Grid) -> Option<Grid>| {
        train.iter().any(|pair| rule(&pair.input).as_ref() != Some(&pair.output))
            || rule(&test.input).is_none_or(|output| output == test.output)
    };
    let agrees = |other: &Family| match other.rule {
        Rule::Fixed(_) if other.needs_squares() && !all().all(is_square) => true,
        Rule::Fixed(rule) => is_harmless(&|grid| Some(rule(grid))),
        Rule::Scene(_, change) => (1..10).all(|ink| is_harmless(&|grid| change(grid, ink))),
        Rule::Recolour if other.name == family.name => {
            let is_shown = |colour| train.iter().any(|pair| pair.input.cells().contains(colour));
            test.input.cells().iter().all(is_shown)
        }
        Rule::Recolour => family.grade == other.grade || !is_recolouring(train),
    };
    all().all(|pair| pair.input != pair.output)
        && train.iter().all(|pair| pair.input != test.input)
        && Family::ALL.iter().filter(|other| other.grade <= family.grade).all(agrees)
}

fn is_recolouring(pairs: &[Pair]) -> bool {
    let mut table = [None; 10];
    pairs.iter().all(|Pair { input, output }| {
        let mut cells = input.cells().iter().zip(output.cells());
        (input.height(), input.width()) == (output.height(), output.width())
            && cells.all(|(&old, &new)| *table[usize::from(old)].get_or_insert(new) == new)
    })
}
