//! The keys by which tasks are compared for overlap.
//!
//! A key is the same for all augmented copies of a pair or puzzle. Numbering the colours in order
//! of appearance cancels recolouring, and taking the smallest hash over the eight symmetries
//! cancels mirroring and rotation. Adapters store these keys, so the method must not change.

use std::collections::BTreeMap;

use crate::files::Fingerprint;
use crate::puzzles::augment::Augmentation;
use crate::puzzles::grid::Grid;
use crate::puzzles::task::{Problem, Puzzle};

/// Maps the key of each pair whose output is known to the evidence, in bits, that two tasks are
/// related if they share the pair.
pub(crate) fn pair_keys(task: &Problem) -> BTreeMap<u64, f64> {
    let train = task.puzzle.train.iter().map(|pair| (&pair.input, &pair.output));
    let test = task.puzzle.test_inputs.iter().zip(task.answers.iter().flatten());

    let mut keys = BTreeMap::new();
    for (input, output) in train.chain(test) {
        let key = smallest_over_symmetries(|symmetry| relabel(&[input, output], symmetry).hash);
        keys.insert(key, evidence_bits(input, output));
    }
    keys
}

/// The key of a whole puzzle. It does not change if the pairs are reordered, or if one symmetry and
/// one recolouring are applied to all grids together.
pub(crate) fn puzzle_key(puzzle: &Puzzle) -> u64 {
    // A part is a train pair or a test input.
    let mut parts: Vec<Vec<&Grid>> = Vec::new();
    parts.extend(puzzle.train.iter().map(|pair| vec![&pair.input, &pair.output]));
    parts.extend(puzzle.test_inputs.iter().map(|input| vec![input]));

    smallest_over_symmetries(|symmetry| hash_parts(&parts, symmetry))
}

fn smallest_over_symmetries(hash: impl Fn(&Augmentation) -> u64) -> u64 {
    Augmentation::symmetries().iter().map(hash).fold(u64::MAX, u64::min)
}

/// Hashes the parts of a puzzle under one symmetry, regardless of their order and colours.
///
/// Each part is relabelled separately, which loses which colours the parts have in common. To keep
/// that information, each colour is described by the label that it has in each part.
fn hash_parts(parts: &[Vec<&Grid>], symmetry: &Augmentation) -> u64 {
    let parts: Vec<Relabelled> = parts.iter().map(|grids| relabel(grids, symmetry)).collect();

    let mut descriptions = Vec::new();
    for colour in 0..10 {
        let mut description: Vec<(u64, u8)> =
            parts.iter().map(|part| (part.hash, part.labels[colour])).collect();
        // This sort cancels the order of the parts.
        description.sort_unstable();
        descriptions.push(description);
    }
    // This sort cancels the numbering of the colours.
    descriptions.sort_unstable();

    let mut bytes = Vec::new();
    for (part_hash, label) in descriptions.into_iter().flatten() {
        bytes.extend(part_hash.to_le_bytes());
        bytes.push(label);
    }
    hash_bytes(&bytes)
}

/// Grids whose colours were replaced by labels, which count from 1 in order of first appearance.
struct Relabelled {
    /// The hash of the grids' sizes and labels.
    hash: u64,
    /// The label of each colour, or 0 if the colour does not appear.
    labels: [u8; 10],
}

/// Applies `symmetry` to `grids`, and labels their colours.
fn relabel(grids: &[&Grid], symmetry: &Augmentation) -> Relabelled {
    let mut labels = [0; 10];
    let mut labels_used = 0;
    let mut bytes = Vec::new();

    for grid in grids {
        let grid = symmetry.grid(grid);
        bytes.extend([grid.height() as u8, grid.width() as u8]);
        for &colour in grid.cells() {
            let label = &mut labels[usize::from(colour)];
            if *label == 0 {
                labels_used += 1;
                *label = labels_used;
            }
            bytes.push(*label);
        }
    }
    Relabelled { hash: hash_bytes(&bytes), labels }
}

/// How unlikely it is, in bits, that two unrelated tasks share a pair.
///
/// The main term is the number of bits needed to arrange the input's cells, given how many cells
/// each colour has, and ignoring which colour is which. The output adds nothing, because a simple
/// rule may determine it. Size adds a quarter of a bit per cell, because tasks seldom share a large
/// grid, even a nearly empty grid.
fn evidence_bits(input: &Grid, output: &Grid) -> f64 {
    if has_one_colour(input) && has_one_colour(output) {
        return 0.0;
    }

    let mut cells_by_colour = [0; 10];
    for &colour in input.cells() {
        cells_by_colour[usize::from(colour)] += 1;
    }
    let cells = input.cells().len();
    let colours = cells_by_colour.iter().filter(|&&count| count > 0).count();

    // The logarithm of the multinomial coefficient, less the ways to rename the colours.
    let within_colour_bits: f64 = cells_by_colour.into_iter().map(log2_factorial).sum();
    let arrangement_bits = log2_factorial(cells) - within_colour_bits - log2_factorial(colours);
    arrangement_bits + cells as f64 / 4.0
}

fn has_one_colour(grid: &Grid) -> bool {
    grid.cells().iter().all(|&colour| colour == grid.at(0, 0))
}

fn log2_factorial(n: usize) -> f64 {
    (2..=n).map(|factor| (factor as f64).log2()).sum()
}

fn hash_bytes(bytes: &[u8]) -> u64 {
    Fingerprint::default().add(bytes).number()
}
