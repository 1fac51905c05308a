//! The sets of tasks that are evaluated.
//!
//! Each entry of `eval.tasks` is an original set. The config can add copies of it: with augmented
//! puzzles, under other caps on tool calls, or without personas.

use anyhow::Result;
use arc_data::files::Fingerprint;
use arc_data::puzzles::{Augmentation, Problem};
use arc_envs::EnvTask;
use arc_settings::Config;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::datasets::Datasets;
use crate::journal::key_of;

/// Tasks that are played under the same rules, and reported under one label.
pub(super) struct EvalSet {
    pub(super) label: String,
    pub(super) tasks: Vec<EnvTask>,
    /// For each task, the key that its episodes are stored under in a journal.
    pub(super) keys: Vec<String>,
    /// For a copy, the index of its original among all sets.
    pub(super) copy_of: Option<usize>,
    pub(super) rules: Rules,
}

/// The settings of an episode that can differ between sets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rules {
    /// The cap on tool calls.
    pub(super) max_calls: Option<usize>,
    /// Whether episodes are played without the harness's personas.
    pub(super) is_single_pass: bool,
}

impl EvalSet {
    fn new(label: String, tasks: Vec<EnvTask>, copy_of: Option<usize>, rules: Rules) -> Self {
        let suffix = if rules.is_single_pass { "/single" } else { "" };
        let keys = tasks.iter().map(|task| key_of(task, rules.max_calls) + suffix).collect();
        Self { label, tasks, keys, copy_of, rules }
    }

    pub(super) fn is_original(&self) -> bool {
        self.copy_of.is_none()
    }
}

/// One original set for each entry of `eval.tasks`, each followed by its copies.
pub(super) fn eval_sets(config: &Config, datasets: Datasets) -> Result<Vec<EvalSet>> {
    let usual_rules = Rules { max_calls: config.episode.max_calls, is_single_pass: false };
    let mut sets = Vec::new();
    for source in datasets.sources("eval")? {
        let label = source.label();
        let tasks = datasets.tasks(source)?;
        let original_index = sets.len();
        sets.push(EvalSet::new(label.to_owned(), tasks.clone(), None, usual_rules));

        let mut add_copy = |variation: &str, tasks, rules| {
            let label = format!("{label} ({variation})");
            sets.push(EvalSet::new(label, tasks, Some(original_index), rules));
        };
        if let Some(augmented) = augmented_tasks(config, &tasks) {
            add_copy("augmented", augmented, usual_rules);
        }
        for &cap in &config.eval.call_caps {
            let rules = Rules { max_calls: Some(cap), ..usual_rules };
            add_copy(&format!("cap {cap}"), tasks.clone(), rules);
        }
        if !config.harness.personas.is_empty() {
            add_copy("single pass", tasks, Rules { is_single_pass: true, ..usual_rules });
        }
    }
    Ok(sets)
}

/// An augmented copy of each task, if `eval.augment` is set and all tasks are puzzles.
fn augmented_tasks(config: &Config, tasks: &[EnvTask]) -> Option<Vec<EnvTask>> {
    let copy_of = |task: &EnvTask| {
        let puzzle = task.puzzle().filter(|_| config.eval.augment)?;
        Some(EnvTask::new(task.env.clone(), augment(puzzle, config.run.seed)))
    };
    tasks.iter().map(copy_of).collect()
}

/// Rotates a puzzle, and changes every colour except black, which many tasks use as their background.
fn augment(task: &Problem, run_seed: u64) -> Problem {
    let seed = Fingerprint::default().add(run_seed.to_le_bytes()).add(&task.id).number();
    let mut random = ChaCha8Rng::seed_from_u64(seed);

    // Each colour becomes its successor in a random cycle, so no colour maps to itself.
    let mut cycle: Vec<u8> = (1..=9).collect();
    cycle.shuffle(&mut random);
    let mut colours = [0; 10];
    for (index, &colour) in cycle.iter().enumerate() {
        colours[usize::from(colour)] = cycle[(index + 1) % cycle.len()];
    }

    let quarters = random.random_range(1..4);
    Augmentation { mirrored: false, quarters, colours }.task(task)
}
