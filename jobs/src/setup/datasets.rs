//! The tasks that a config names, with the evaluation tasks kept out of training.

use arc_runfolder::Progress;
use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use arc_data::files::bad_input;
use arc_data::puzzles::{Catalog, Problem, TaskIndex};
use arc_envs::{Content, EnvKind, EnvTask, PromptIndex};
use arc_masking::ChatFormat;
use arc_rollout::Budget;
use arc_settings::{Config, Overlaps, TaskSource};

use crate::setup::host::Plugins;

#[derive(Clone, Copy)]
pub struct Datasets<'a> {
    pub(crate) config: &'a Config,
    pub(crate) catalog: &'a Catalog,
    pub(crate) progress: &'a Progress,
    pub(crate) format: &'a ChatFormat,
    pub(crate) budget: Budget,
    pub(crate) plugins: Plugins,
}

/// A task of a list, after the place of its entry there.
pub type Listed = (usize, EnvTask);

impl<'a> Datasets<'a> {
    /// The entries of a stage that is about to play them.
    pub fn sources(&self, stage: &str) -> Result<&'a [TaskSource]> {
        let hint = match self.config.env.kind {
            EnvKind::Games => "name a folder of games there, or add `generate = {}`",
            _ => "name JSON Lines or Parquet there, with a row for each task",
        };
        let sources = Some(self.config.tasks_of(stage)).filter(|sources| !sources.is_empty());
        sources.ok_or_else(|| bad_input(format!("`{stage}.tasks` is missing"), hint))
    }

    /// The tasks of `distill` or `rl`, with those that overlap `eval.tasks` dealt with.
    pub fn training_tasks(&self, stage: &str) -> Result<Vec<Listed>> {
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
            own().filter_map(EnvTask::puzzle).filter_map(first).collect();
        let rows = self.prompt_index(others.iter().filter(|task| task.row().is_some()))?;
        let own_rows = self.prompt_index(own().filter(|task| task.row().is_some()))?;
        found.extend(rows.overlaps(&own_rows).map(|(id, other)| (id.clone(), other.clone())));
        Ok(found)
    }

    /// The tasks of one entry. Its puzzles may come without answers.
    pub fn tasks(&self, source: &TaskSource) -> Result<Vec<EnvTask>> {
        self.read(source, || source.problems(self.catalog))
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
            let answered = || Ok(source.load(self.catalog)?.iter().map(Into::into).collect());
            for mut task in self.read(source, answered)? {
                if places.get(task.id()).is_some_and(|&place| tasks[place].1 == task) {
                    repeats += 1;
                    continue;
                }
                // ARC-AGI-2 has edited versions of ARC-AGI-1's tasks under the same ids.
                while places.contains_key(task.id()) {
                    task.rename(format!("{}:{}", source.label(), task.id()));
                }
                places.insert(task.id().clone(), tasks.len());
                tasks.push((entry, task));
            }
            if repeats > 0 {
                self.progress
                    .note(format!("{repeats} tasks of {} are listed already", source.label()));
            }
        }
        Ok(tasks)
    }

    fn read(
        &self,
        source: &TaskSource,
        puzzles: impl FnOnce() -> Result<Vec<Problem>>,
    ) -> Result<Vec<EnvTask>> {
        let contents: Vec<Content> =
            match self.config.env_named(source.env.as_deref())?.settings.kind {
                EnvKind::Puzzles => puzzles()?.into_iter().map(Content::Puzzle).collect(),
                EnvKind::Games => {
                    source.games()?.into_iter().map(|game| Content::Row(game.into())).collect()
                }
                _ => source.rows()?.into_iter().map(Content::Row).collect(),
            };
        Ok(contents.into_iter().map(|content| EnvTask::new(source.env.clone(), content)).collect())
    }
}

pub(crate) fn puzzle_index(tasks: &[EnvTask]) -> TaskIndex {
    let mut index = TaskIndex::default();
    tasks.iter().filter_map(EnvTask::puzzle).for_each(|task| index.add(task));
    index
}
