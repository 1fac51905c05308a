//! What is evaluated: the entries of `eval.tasks`, their augmented copies, and the same tasks
//! under other caps on tool calls.

use anyhow::Result;
use arc_files::Fingerprint;
use arc_puzzles::{Augmentation, Problem, fingerprint};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::job::Job;

pub(super) struct Set {
    pub(super) label: String,
    pub(super) tasks: Vec<Problem>,
    /// Identifies each task as a player meets it, so episodes still count once answers are added.
    pub(super) keys: Vec<String>,
    /// The place of the set whose tasks these are, in disguise or under another cap.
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

impl Job {
    pub(super) fn eval_sets(&self) -> Result<Vec<Set>> {
        let mut sets = Vec::new();
        for source in &self.config.eval.tasks {
            let (label, tasks) = (source.label(), source.problems(&self.catalog)?);
            let (originals, cap) = (Some(sets.len()), self.budget.max_calls);
            sets.push(Set::new(label.to_owned(), tasks.clone(), None, cap));
            if self.config.eval.augment {
                let copies = tasks.iter().map(|task| disguise(task, self.config.run.seed));
                sets.push(Set::new(
                    format!("{label} (augmented)"),
                    copies.collect(),
                    originals,
                    cap,
                ));
            }
            for &cap in &self.config.eval.call_caps {
                sets.push(Set::new(
                    format!("{label} (cap {cap})"),
                    tasks.clone(),
                    originals,
                    Some(cap),
                ));
            }
        }
        Ok(sets)
    }
}

/// Always turned, and every colour changes but black, which many tasks take as their background.
fn disguise(task: &Problem, seed: u64) -> Problem {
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
