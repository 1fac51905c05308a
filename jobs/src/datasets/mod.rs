//! The tasks that a config names, with the evaluation tasks kept out of training.

mod batches;
mod held_out;
mod leaks;
mod samples;
mod trained_on;

use arc_runfolder::Progress;
use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::{Catalog, Problem, TaskIndex};
use arc_envs::{EnvTask, PromptIndex, TaskReading, TaskSource};
use arc_masking::ChatFormat;
use arc_rollout::Budget;
use arc_settings::{Config, Overlaps};

pub(crate) use self::samples::{SftData, to_sample};
use crate::host::Plugins;
use crate::job::Job;

#[derive(Clone, Copy)]
pub(crate) struct Datasets<'a> {
    pub(crate) config: &'a Config,
    pub(crate) catalog: &'a Catalog,
    pub(crate) progress: &'a Progress,
    pub(crate) format: &'a ChatFormat,
    pub(crate) budget: Budget,
    pub(crate) plugins: Plugins,
}

/// A task of a list, after the place of its entry there.
pub(crate) type Listed = (usize, EnvTask);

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

    /// The entries of a stage that is about to play them.
    pub(crate) fn sources(&self, stage: &str) -> Result<&'a [TaskSource]> {
        let hint = self.config.env.kind.how_to_list_tasks();
        let sources = Some(self.config.tasks_of(stage)).filter(|sources| !sources.is_empty());
        sources.ok_or_else(|| bad_input(format!("`{stage}.tasks` is missing"), hint))
    }

    /// The tasks of `distill` or `rl`, with those that overlap `eval.tasks` dealt with.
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

    /// By id: each of `tasks` that overlaps one of `others`, with that one.
    pub(crate) fn overlaps(
        &self,
        tasks: &[Listed],
        others: &[EnvTask],
    ) -> Result<BTreeMap<String, String>> {
        let (own, puzzles) = (|| tasks.iter().map(|(_, task)| task), puzzle_index(others));
        let first = |task: &Problem| {
            Some((task.id.clone(), puzzles.each_overlap(task).next()?.id.to_owned()))
        };
        let mut found: BTreeMap<_, _> =
            own().filter_map(|task| task.puzzle()).filter_map(first).collect();
        let rows = self.prompt_index(others.iter().filter(|task| task.puzzle().is_none()))?;
        let own_rows = self.prompt_index(own().filter(|task| task.puzzle().is_none()))?;
        found.extend(rows.overlaps(&own_rows).map(|(id, other)| (id.clone(), other.clone())));
        Ok(found)
    }

    /// The tasks of one entry. Its puzzles may come without answers.
    pub(crate) fn tasks(&self, source: &TaskSource) -> Result<Vec<EnvTask>> {
        self.read(source, TaskReading { catalog: self.catalog, needs_answers: false })
    }

    pub(crate) fn eval_tasks(&self) -> Result<Vec<EnvTask>> {
        let sets = self.config.tasks_of("eval").iter().map(|source| self.tasks(source));
        Ok(sets.collect::<Result<Vec<_>>>()?.concat())
    }

    pub(crate) fn prompt_index<'t>(
        &self,
        tasks: impl IntoIterator<Item = &'t EnvTask>,
    ) -> Result<PromptIndex> {
        let mut index = PromptIndex::default();
        let envs = self.config.all_envs();
        for task in tasks {
            match envs.iter().find(|env| env.name == task.env) {
                Some(env) => index.add(task, env)?,
                None => index.add(task, &self.config.env_named(task.env.as_deref())?)?,
            }
        }
        Ok(index)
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

    /// The tasks of several sources as one set. A task that two of them hold counts once.
    pub(crate) fn load_tasks(&self, sources: &[TaskSource]) -> Result<Vec<Listed>> {
        let mut tasks: Vec<Listed> = Vec::new();
        let mut places: HashMap<String, usize> = HashMap::new();
        for (entry, source) in sources.iter().enumerate() {
            let mut repeats = 0;
            let reading = TaskReading { catalog: self.catalog, needs_answers: true };
            for mut task in self.read(source, reading)? {
                if places.get(task.id()).is_some_and(|&place| tasks[place].1 == task) {
                    repeats += 1;
                    continue;
                }
                // ARC-AGI-2 has edited versions of ARC-AGI-1's tasks under the same ids.
                while places.contains_key(task.id()) {
                    task.task = task.renamed(format!("{}:{}", source.label(), task.id()));
                }
                places.insert(task.id().to_owned(), tasks.len());
                tasks.push((entry, task));
            }
            if repeats > 0 {
                self.progress
                    .note(format!("{repeats} tasks of {} are listed already", source.label()));
            }
        }
        Ok(tasks)
    }

    fn read(&self, source: &TaskSource, reading: TaskReading) -> Result<Vec<EnvTask>> {
        let kind = self.config.env_named(source.env.as_deref())?.kind();
        let tasks = kind.read(source, reading)?;
        Ok(tasks.into_iter().map(|task| EnvTask { env: source.env.clone(), task }).collect())
    }
}

pub(crate) fn puzzle_index(tasks: &[EnvTask]) -> TaskIndex {
    let mut index = TaskIndex::default();
    tasks.iter().filter_map(|task| task.puzzle()).for_each(|task| index.add(task));
    index
}
