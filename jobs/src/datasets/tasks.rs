//! Reads the tasks of a config's lists, and finds those that overlap the evaluation tasks.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::{Catalog, TaskIndex};
use arc_envs::{EnvTask, PromptIndex, TaskReading, TaskSource};
use arc_masking::ChatFormat;
use arc_rollout::Budget;
use arc_runfolder::Progress;
use arc_settings::{Config, Overlaps};

use crate::host::Plugins;
use crate::job::Job;

/// The number of overlapping tasks that a message names.
const EXAMPLES_SHOWN: usize = 3;

/// Reads a config's data. It caches nothing, so each call reads the files again.
#[derive(Clone, Copy)]
pub(crate) struct Datasets<'a> {
    pub(super) config: &'a Config,
    pub(super) catalog: &'a Catalog,
    pub(super) progress: &'a Progress,
    pub(super) format: &'a ChatFormat,
    pub(super) budget: Budget,
    pub(super) plugins: Plugins,
}

/// The index of an entry in a list such as `rl.tasks`, and one of that entry's tasks.
pub(crate) type Listed = (usize, EnvTask);

/// For the id of each task that overlaps another task, the id of that other task.
pub(super) type OverlapsById = BTreeMap<String, String>;

impl<'a> Datasets<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        Self {
            config: &job.config,
            catalog: &job.host.catalog,
            progress: &job.host.progress,
            format: &job.model.format,
            budget: job.budget,
            plugins: job.host.plugins,
        }
    }

    /// The entries of a stage's `tasks`. Fails if there are none.
    pub(crate) fn sources(&self, stage: &str) -> Result<&'a [TaskSource]> {
        let sources = self.config.tasks_of(stage);
        if sources.is_empty() {
            let hint = self.config.env.kind.how_to_list_tasks();
            return Err(bad_input(format!("`{stage}.tasks` is missing"), hint));
        }
        Ok(sources)
    }

    /// The tasks of `distill` or `rl`. Those that overlap `eval.tasks` are refused, left out or
    /// allowed, as `eval.overlaps` says.
    pub(crate) fn training_tasks(&self, stage: &str) -> Result<Vec<Listed>> {
        let mut tasks = self.load_tasks(self.sources(stage)?)?;
        let leaks = self.overlaps(&tasks, &self.eval_tasks()?)?;
        self.report_overlaps(&format!("tasks of `{stage}.tasks`"), &leaks)?;

        if self.config.eval.overlaps == Overlaps::Exclude {
            tasks.retain(|(_, task)| !leaks.contains_key(task.id()));
        }
        if tasks.is_empty() {
            let message = format!("every task of `{stage}.tasks` overlaps `eval.tasks`");
            return Err(bad_input(message, "train and evaluate on different tasks"));
        }
        Ok(tasks)
    }

    /// The tasks of one entry, for evaluation. Its puzzles may come without answers.
    pub(crate) fn tasks(&self, source: &TaskSource) -> Result<Vec<EnvTask>> {
        self.read(source, TaskReading { catalog: self.catalog, needs_answers: false })
    }

    /// The tasks of all entries of `eval.tasks`.
    pub(crate) fn eval_tasks(&self) -> Result<Vec<EnvTask>> {
        let mut tasks = Vec::new();
        for source in self.config.tasks_of("eval") {
            tasks.extend(self.tasks(source)?);
        }
        Ok(tasks)
    }

    /// The tasks of several entries as one set for training, in which ids are unique. A task that
    /// two entries hold counts once.
    pub(super) fn load_tasks(&self, sources: &[TaskSource]) -> Result<Vec<Listed>> {
        let reading = TaskReading { catalog: self.catalog, needs_answers: true };
        let mut tasks: Vec<Listed> = Vec::new();
        let mut index_by_id: HashMap<String, usize> = HashMap::new();
        for (entry, source) in sources.iter().enumerate() {
            let label = source.label();
            let mut repeats = 0;
            for mut task in self.read(source, reading)? {
                if index_by_id.get(task.id()).is_some_and(|&index| tasks[index].1 == task) {
                    repeats += 1;
                    continue;
                }
                // Different tasks can have one id: ARC-AGI-2 has edited versions of ARC-AGI-1's.
                while index_by_id.contains_key(task.id()) {
                    task.task = task.renamed(format!("{label}:{}", task.id()));
                }
                index_by_id.insert(task.id().to_owned(), tasks.len());
                tasks.push((entry, task));
            }
            if repeats > 0 {
                self.progress.note(format!("{repeats} tasks of {label} are listed already"));
            }
        }
        Ok(tasks)
    }

    pub(super) fn read(&self, source: &TaskSource, reading: TaskReading) -> Result<Vec<EnvTask>> {
        let kind = self.config.env_named(source.env.as_deref())?.kind();
        let tasks = kind.read(source, reading)?;
        Ok(tasks.into_iter().map(|task| EnvTask { env: source.env.clone(), task }).collect())
    }

    /// Finds those of `listed` that overlap one of `others`.
    pub(super) fn overlaps(&self, listed: &[Listed], others: &[EnvTask]) -> Result<OverlapsById> {
        let tasks = listed.iter().map(|(_, task)| task);
        let mut found = OverlapsById::new();

        let other_puzzles = puzzle_index(others);
        for puzzle in tasks.clone().filter_map(|task| task.puzzle()) {
            if let Some(overlap) = other_puzzles.each_overlap(puzzle).next() {
                found.insert(puzzle.id.clone(), overlap.id.to_owned());
            }
        }

        let other_rows = self.prompt_index(others.iter().filter(|task| task.puzzle().is_none()))?;
        let rows = self.prompt_index(tasks.filter(|task| task.puzzle().is_none()))?;
        for (id, other_id) in other_rows.overlaps(&rows) {
            found.insert(id.clone(), other_id.clone());
        }
        Ok(found)
    }

    /// An index that finds `tasks` by their keys, or by their prompts in their own environments.
    pub(super) fn prompt_index<'t>(
        &self,
        tasks: impl IntoIterator<Item = &'t EnvTask>,
    ) -> Result<PromptIndex> {
        let mut index = PromptIndex::default();
        // Made once, because `env_named` builds a config anew on each call.
        let envs = self.config.all_envs();
        for task in tasks {
            match envs.iter().find(|env| env.name == task.env) {
                Some(env) => index.add(task, env)?,
                None => index.add(task, &self.config.env_named(task.env.as_deref())?)?,
            }
        }
        Ok(index)
    }

    /// Tells the user of training tasks that overlap `eval.tasks`, with an error if `eval.overlaps`
    /// refuses them. `noun` is what the message calls the training tasks.
    pub(super) fn report_overlaps(&self, noun: &str, leaks: &OverlapsById) -> Result<()> {
        if leaks.is_empty() {
            return Ok(());
        }
        let describe = |(id, eval_id): (&String, &String)| {
            if id == eval_id { id.clone() } else { format!("{id} as {eval_id}") }
        };
        let examples: Vec<String> = leaks.iter().take(EXAMPLES_SHOWN).map(describe).collect();
        let examples = examples.join(", ");
        let finding = format!("{} {noun} overlap `eval.tasks`, such as {examples}", leaks.len());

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
}

/// An index that finds the puzzles among `tasks` by their pairs of grids.
pub(super) fn puzzle_index(tasks: &[EnvTask]) -> TaskIndex {
    let mut index = TaskIndex::default();
    for puzzle in tasks.iter().filter_map(|task| task.puzzle()) {
        index.add(puzzle);
    }
    index
}
