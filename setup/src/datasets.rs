//! The tasks that a config names, with the evaluation tasks kept out of training.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use arc_files::bad_input;
use arc_masking::ChatFormat;
use arc_puzzles::{Catalog, Problem, Puzzle, Task, TaskIndex};
use arc_rollout::Budget;
use arc_settings::{Config, Overlaps, TaskSource};
use rayon::prelude::*;

use crate::progress::Progress;

#[derive(Clone, Copy)]
pub struct Datasets<'a> {
    pub(crate) config: &'a Config,
    pub(crate) catalog: &'a Catalog,
    pub(crate) progress: &'a Progress,
    pub(crate) format: &'a ChatFormat,
    pub(crate) budget: Budget,
}

impl Datasets<'_> {
    /// The tasks of the list at `key`, with those that overlap `eval.tasks` dealt with.
    pub fn training_tasks(&self, key: &str, sources: &[TaskSource]) -> Result<Vec<Task>> {
        let mut tasks = self.load_tasks(sources)?;
        let index = TaskIndex::of(&self.eval_tasks()?);
        let leak = |task: &Task| {
            Some((task.id.clone(), index.each_overlap(&task.into()).next()?.id.to_owned()))
        };
        let leaks: BTreeMap<String, String> = tasks.iter().filter_map(leak).collect();
        self.report_overlaps(&format!("tasks of `{key}`"), &leaks)?;
        if self.config.eval.overlaps == Overlaps::Exclude {
            tasks.retain(|task| !leaks.contains_key(&task.id));
        }
        if tasks.is_empty() {
            let message = format!("every task of `{key}` overlaps `eval.tasks`");
            return Err(bad_input(message, "train and evaluate on different tasks"));
        }
        Ok(tasks)
    }

    /// Those of `rl.tasks` whose prompts leave room for an answer, sorted by id.
    pub fn rl_tasks(&self) -> Result<Vec<Task>> {
        let all = self.training_tasks("rl.tasks", &self.config.rl.tasks)?;
        let (count, lengths) =
            (all.len(), self.prompt_lengths(all.iter().map(|task| &task.puzzle).collect())?);
        let playable =
            all.into_iter().zip(lengths).filter(|(_, length)| self.budget.admits(*length));
        let mut tasks: Vec<Task> = playable.map(|(task, _)| task).collect();
        if tasks.is_empty() {
            let message =
                format!("none of the {count} tasks has a prompt that leaves room for an answer");
            return Err(bad_input(message, "raise `episode.max_tokens`"));
        }
        if tasks.len() < count {
            let skipped = count - tasks.len();
            self.progress.warn(format!(
                "{skipped} of {count} tasks are skipped: their prompts are too long"
            ));
        }
        // As the fingerprint ignores the order of the tasks, so must the draws.
        tasks.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(tasks)
    }

    /// The tasks of one entry, with or without answers.
    pub fn problems(&self, source: &TaskSource) -> Result<Vec<Problem>> {
        source.problems(self.catalog)
    }

    pub(crate) fn eval_tasks(&self) -> Result<Vec<Problem>> {
        let sets = self.config.eval.tasks.iter().map(|source| self.problems(source));
        Ok(sets.collect::<Result<Vec<_>>>()?.concat())
    }

    /// `leaks` gives an evaluation task for each training task that overlaps one.
    pub(crate) fn report_overlaps(
        &self,
        what: &str,
        leaks: &BTreeMap<String, String>,
    ) -> Result<()> {
        if leaks.is_empty() {
            return Ok(());
        }
        let name = |(id, other): (&String, &String)| {
            if id == other { id.clone() } else { format!("{id} as {other}") }
        };
        let some = leaks.iter().take(3).map(name).collect::<Vec<_>>().join(", ");
        let finding = format!("{} {what} overlap `eval.tasks`, such as {some}", leaks.len());
        match self.config.eval.overlaps {
            Overlaps::Refuse => {
                let hint = r#"set `eval.overlaps` to "exclude" to leave them out, or to "allow""#;
                return Err(bad_input(finding, hint));
            }
            Overlaps::Exclude => self.progress.note(format!("{finding}; they are left out")),
            Overlaps::Allow => {
                self.progress.warn(format!("{finding}; scores on them will mean nothing"));
            }
        }
        Ok(())
    }

    pub(crate) fn prompt_lengths(&self, puzzles: Vec<&Puzzle>) -> Result<Vec<usize>> {
        let length = |puzzle| Ok(self.config.harness.opening(puzzle, self.format)?.tokens.len());
        puzzles.into_par_iter().map(length).collect()
    }

    /// The tasks of several sources as one set. A task that two of them hold counts once.
    pub(crate) fn load_tasks(&self, sources: &[TaskSource]) -> Result<Vec<Task>> {
        let mut tasks: Vec<Task> = Vec::new();
        let mut places = HashMap::new();
        for source in sources {
            let mut repeats = 0;
            for mut task in source.load(self.catalog)? {
                if let Some(&place) = places.get(&task.id) {
                    if tasks[place] == task {
                        repeats += 1;
                        continue;
                    }
                    // ARC-AGI-2 has edited versions of ARC-AGI-1's tasks under the same ids.
                    task.id = format!("{}:{}", source.label(), task.id);
                }
                places.insert(task.id.clone(), tasks.len());
                tasks.push(task);
            }
            if repeats > 0 {
                self.progress
                    .note(format!("{repeats} tasks of {} are listed already", source.label()));
            }
        }
        Ok(tasks)
    }
}
