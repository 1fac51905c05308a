//! What is evaluated: the entries of `eval.tasks`, their augmented copies, and the same tasks
//! under other caps on tool calls.

use anyhow::Result;
use arc_files::Fingerprint;
use arc_puzzles::{Augmentation, Problem, fingerprint};
use arc_settings::EvalSettings;
use arc_setup::Datasets;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(super) struct Set {
    pub(super) label: String,
    pub(super) tasks: Vec<Problem>,
    /// Identifies each task as the model meets it, so episodes still count once answers are added.
    pub(super) keys: Vec<String>,
    /// The place of the set whose tasks these are, augmented or under another cap.
    pub(super) copy_of: Option<usize>,
    pub(super) max_calls: Option<usize>,
}

impl Set {
    fn new(
        label: String,
        tasks: Vec<Problem>,
        copy_of: Option<usize>,
        max_calls: Option<usize>,
    ) -> Self {
        let key = |task: &Problem| {
            let cap = max_calls.map_or(String::new(), |calls| format!("/{calls}"));
            fingerprint([Problem { answers: None, ..task.clone() }]) + &cap
        };
        Self { label, keys: tasks.iter().map(key).collect(), tasks, copy_of, max_calls }
    }
}

pub(super) fn eval_sets(
    settings: &EvalSettings,
    datasets: Datasets,
    max_calls: Option<usize>,
    seed: u64,
) -> Result<Vec<Set>> {
    let mut sets = Vec::new();
    for source in &settings.tasks {
        let (label, tasks, originals) =
            (source.label(), datasets.problems(source)?, Some(sets.len()));
        sets.push(Set::new(label.to_owned(), tasks.clone(), None, max_calls));
        if settings.augment {
            let copies = tasks.iter().map(|task| augment(task, seed)).collect();
            sets.push(Set::new(format!("{label} (augmented)"), copies, originals, max_calls));
        }
        for &cap in &settings.call_caps {
            let label = format!("{label} (cap {cap})");
            sets.push(Set::new(label, tasks.clone(), originals, Some(cap)));
        }
    }
    Ok(sets)
}

/// Always turned, and every colour changes but black, which many tasks take as their background.
fn augment(task: &Problem, seed: u64) -> Problem {
    let seed = Fingerprint::default().add(seed.to_le_bytes()).add(&task.id).number();
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut cycle: Vec<u8> = (1..=9).collect();
    cycle.shuffle(&mut random);
    let mut colours = [0; 10];
    for (place, &colour) in cycle.iter().enumerate() {
        colours[usize::from(colour)] = cycle[(place + 1) % cycle.len()];
    }
    Augmentation { mirrored: false, quarters: random.random_range(1..4), colours }.task(task)
}
