//! What is evaluated: the entries of `eval.tasks`, their augmented copies, and the same tasks
//! under other caps on tool calls or without personas.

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

pub(super) struct Set {
    pub(super) label: String,
    pub(super) tasks: Vec<EnvTask>,
    pub(super) keys: Vec<String>,
    /// The place of the set whose tasks these are, augmented or under other rules.
    pub(super) copy_of: Option<usize>,
    pub(super) rules: Rules,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rules {
    pub(super) max_calls: Option<usize>,
    /// Without the harness's personas.
    pub(super) is_single_pass: bool,
}

impl Set {
    fn new(label: String, tasks: Vec<EnvTask>, copy_of: Option<usize>, rules: Rules) -> Self {
        let pass = if rules.is_single_pass { "/single" } else { "" };
        let key = |task| key_of(task, rules.max_calls) + pass;
        Self { label, keys: tasks.iter().map(key).collect(), tasks, copy_of, rules }
    }
}

pub(super) fn eval_sets(config: &Config, datasets: Datasets) -> Result<Vec<Set>> {
    let (mut sets, usual) =
        (Vec::new(), Rules { max_calls: config.episode.max_calls, is_single_pass: false });
    for source in datasets.sources("eval")? {
        let (label, tasks, originals) = (source.label(), datasets.tasks(source)?, Some(sets.len()));
        sets.push(Set::new(label.to_owned(), tasks.clone(), None, usual));
        let mut add = |what: &str, tasks, rules| {
            sets.push(Set::new(format!("{label} ({what})"), tasks, originals, rules));
        };
        let augmented = |task: &EnvTask| {
            let copy = augment(task.puzzle().filter(|_| config.eval.augment)?, config.run.seed);
            Some(EnvTask::new(task.env.clone(), copy))
        };
        if let Some(copies) = tasks.iter().map(augmented).collect() {
            add("augmented", copies, usual);
        }
        for &cap in &config.eval.call_caps {
            add(&format!("cap {cap}"), tasks.clone(), Rules { max_calls: Some(cap), ..usual });
        }
        if !config.harness.personas.is_empty() {
            add("single pass", tasks, Rules { is_single_pass: true, ..usual });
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
