use arc_files::Fingerprint;
use arc_puzzles::{Grid, MAX_SIDE, Pair, Puzzle, Task};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::families::{Family, Rule};

/// The least that `max_side` may be.
pub const MIN_INPUT_SIDE: usize = 2;
/// The most that it may be, as some families double a side.
pub const MAX_INPUT_SIDE: usize = MAX_SIDE / 2;

/// Makes `count` puzzles, taking the families in turn. Inputs have sides from 2 to `max_side`.
/// A puzzle depends only on the seed, its family and its number, which also make its id.
///
/// # Panics
/// If there is no family, or `max_side` is out of range.
pub fn generate(families: &[Family], count: usize, max_side: usize, seed: u64) -> Vec<Task> {
    assert!(!families.is_empty() && (MIN_INPUT_SIDE..=MAX_INPUT_SIDE).contains(&max_side));
    let task = |(number, family): (usize, &Family)| {
        let id = format!("{}-{seed}-{number}", family.name);
        let mut random = ChaCha8Rng::seed_from_u64(Fingerprint::default().add(&id).number());
        let (train, test) = loop {
            let mut train = draw_pairs(family, max_side, &mut random);
            let test = train.remove(0);
            if is_fair(&train, &test, family) {
                break (train, test);
            }
        };
        Task {
            id,
            puzzle: Puzzle { train, test_inputs: vec![test.input] },
            answers: vec![test.output],
        }
    };
    families.iter().cycle().take(count).enumerate().map(task).collect()
}

fn draw_pairs(family: &Family, max_side: usize, random: &mut ChaCha8Rng) -> Vec<Pair> {
    let is_square = family.needs_squares() || random.random_bool(0.7);
    let size = |random: &mut ChaCha8Rng| {
        let height = random.random_range(MIN_INPUT_SIDE..=max_side);
        (height, if is_square { height } else { random.random_range(MIN_INPUT_SIDE..=max_side) })
    };
    let shared_size = random.random_bool(0.7).then(|| size(random));
    let mut colours: Vec<u8> = (0..10).collect();
    colours.shuffle(random);
    let table = colours.clone();
    let mut pair = |random: &mut ChaCha8Rng| {
        // A recolouring keeps its colours, so that the examples can show what becomes of each.
        if matches!(family.rule, Rule::Fixed(_)) {
            colours.shuffle(random);
        }
        let palette = &colours[..random.random_range(2..=4)];
        let (height, width) = shared_size.unwrap_or_else(|| size(random));
        let input =
            Grid::from_fn(height, width, |_, _| palette[random.random_range(0..palette.len())]);
        let output = match family.rule {
            Rule::Fixed(rule) => rule(&input),
            Rule::Recolour => {
                Grid::from_fn(height, width, |r, c| table[usize::from(input.at(r, c))])
            }
        };
        Pair { input, output }
    };
    (0..random.random_range(3..=5)).map(|_| pair(random)).collect()
}

/// Whether the examples settle the test output: it is new, and every family that fits them agrees.
fn is_fair(train: &[Pair], test: &Pair, family: &Family) -> bool {
    let all = || train.iter().chain([test]);
    let is_square = |pair: &Pair| pair.input.height() == pair.input.width();
    let agrees = |other: &Family| match other.rule {
        Rule::Fixed(_) if other.needs_squares() && !all().all(is_square) => true,
        Rule::Fixed(rule) => {
            rule(&test.input) == test.output || train.iter().any(|p| rule(&p.input) != p.output)
        }
        Rule::Recolour => {
            let is_shown = |colour| train.iter().any(|pair| pair.input.cells().contains(colour));
            other.name != family.name || test.input.cells().iter().all(is_shown)
        }
    };
    all().all(|pair| pair.input != pair.output)
        && train.iter().all(|pair| pair.input != test.input)
        && Family::ALL.iter().all(agrees)
}
