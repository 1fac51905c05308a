//! Keeps the evaluation tasks out of training, and remembers what was trained on.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use anyhow::Result;
use arc_files::bad_input;
use arc_puzzles::{Problem, Task, TaskIndex};
use arc_traces::{Conversation, Rejection};
use parking_lot::Mutex;

use crate::checkpoints::STAGES;
use crate::config::{Overlaps, TaskSource};
use crate::job::Job;

/// In a stage's folder: the tasks that it trained on, as far as they are known.
pub(crate) const TRAINED_TASKS: &str = "tasks.jsonl";

impl Job {
    /// The tasks of the list at `key`, with those that overlap `eval.tasks` dealt with.
    pub(crate) fn training_tasks(&self, key: &str, sources: &[TaskSource]) -> Result<Vec<Task>> {
        let mut tasks = self.load_tasks(sources)?;
        let index = TaskIndex::of(&self.eval_tasks()?);
        let leak = |task: &Task| {
            Some((task.id.clone(), index.overlaps(&task.into()).first()?.id.to_owned()))
        };
        let leaks: BTreeMap<String, String> = tasks.iter().filter_map(leak).collect();
        self.judge(&format!("tasks of `{key}`"), &leaks)?;
        if self.config.eval.overlaps == Overlaps::Exclude {
            tasks.retain(|task| !leaks.contains_key(&task.id));
        }
        if tasks.is_empty() {
            let message = format!("every task of `{key}` overlaps `eval.tasks`");
            return Err(bad_input(message, "train and evaluate on different tasks"));
        }
        Ok(tasks)
    }

    /// What the run has trained on, up to the stage that `checkpoint` belongs to.
    pub(crate) fn trained_on(&self, checkpoint: &str) -> Result<TaskIndex> {
        let stages = match checkpoint.split('/').next() {
            Some("base" | "teacher") => &[],
            Some("sft") => &STAGES[..1],
            _ => &STAGES[..],
        };
        let mut index = TaskIndex::default();
        for path in stages.iter().map(|stage| self.config.run.dir.join(stage).join(TRAINED_TASKS)) {
            if path.metadata().is_ok_and(|file| file.len() > 0) {
                self.catalog
                    .problems(&path.to_string_lossy())?
                    .iter()
                    .for_each(|task| index.add(task));
            }
        }
        Ok(index)
    }

    pub(crate) fn eval_tasks(&self) -> Result<Vec<Problem>> {
        let sets = self.config.eval.tasks.iter().map(|source| source.problems(&self.catalog));
        Ok(sets.collect::<Result<Vec<_>>>()?.concat())
    }

    /// `leaks` gives an evaluation task for each training task that overlaps one.
    fn judge(&self, what: &str, leaks: &BTreeMap<String, String>) -> Result<()> {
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
}

/// Finds the task of each trace by its `task_id`, and compares that with the evaluation tasks.
pub(crate) struct TraceCheck<'a> {
    job: &'a Job,
    evaluated: Vec<Problem>,
    index: TaskIndex,
    /// By id: `distill.tasks`, `rl.tasks`, and the two ARC datasets. Read when first needed.
    lists: [OnceLock<HashMap<String, Task>>; 4],
    findings: Mutex<Findings>,
}

#[derive(Default)]
struct Findings {
    /// The task that each id was found to be, and the evaluation task that it overlaps.
    tasks: BTreeMap<String, Option<(Problem, Option<String>)>>,
    unchecked: usize,
}

impl<'a> TraceCheck<'a> {
    pub(crate) fn new(job: &'a Job) -> Result<Self> {
        let evaluated = job.eval_tasks()?;
        let index = TaskIndex::of(&evaluated);
        Ok(Self { job, evaluated, index, lists: Default::default(), findings: Mutex::default() })
    }

    pub(crate) fn screen(&self, trace: &Conversation) -> Result<(), Rejection> {
        let mut findings = self.findings.lock();
        let Findings { tasks, unchecked } = &mut *findings;
        let found = trace
            .task_id()
            .and_then(|id| tasks.entry(id).or_insert_with_key(|id| self.find(id)).as_ref());
        match found {
            None => *unchecked += 1,
            Some((_, Some(other))) if self.job.config.eval.overlaps == Overlaps::Exclude => {
                return Err(Rejection::new(
                    "evaluation task",
                    format!("its task overlaps {other}"),
                ));
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Refuses or reports what was found, and returns the tasks whose traces passed.
    pub(crate) fn finish(self) -> Result<Vec<Problem>> {
        let Findings { tasks, unchecked } = self.findings.into_inner();
        let found: Vec<_> = tasks.into_values().flatten().collect();
        let leaks =
            found.iter().filter_map(|(task, other)| Some((task.id.clone(), other.clone()?)));
        self.job.judge("tasks of the traces", &leaks.collect())?;
        if unchecked > 0 {
            self.job.progress.warn(format!(
                "{unchecked} traces are unchecked against `eval.tasks`: they have no `task_id`, or \
                 one that neither the config's tasks nor ARC's have"
            ));
        }
        let keeps_all = self.job.config.eval.overlaps == Overlaps::Allow;
        Ok(found
            .into_iter()
            .filter(|(_, other)| keeps_all || other.is_none())
            .map(|(task, _)| task)
            .collect())
    }

    /// Ids such as `17` recur between files, so `distill.tasks` has the last word on its own.
    /// Otherwise the id may mean any task that has it, and one that overlaps is assumed.
    fn find(&self, id: &str) -> Option<(Problem, Option<String>)> {
        let config = &self.job.config;
        let look_in = |list: usize, sources: &[TaskSource]| {
            // A list that cannot be read is the concern of the stage that plays it.
            let load = || {
                self.job
                    .load_tasks(sources)
                    .into_iter()
                    .flatten()
                    .map(|task| (task.id.clone(), task))
                    .collect()
            };
            self.lists[list].get_or_init(load).get(id).map(Problem::from)
        };
        let mut candidates: Vec<Problem> = look_in(0, &config.distill.tasks).into_iter().collect();
        if candidates.is_empty() {
            candidates.extend(self.evaluated.iter().filter(|task| task.id == id).cloned());
            candidates.extend(look_in(1, &config.rl.tasks));
            if id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                candidates.extend(look_in(2, &["arc-agi-1".into()]));
                candidates.extend(look_in(3, &["arc-agi-2".into()]));
            }
        }
        let judged = candidates.into_iter().map(|task| {
            let other = self.index.overlaps(&task).first().map(|overlap| overlap.id.to_owned());
            (task, other)
        });
        judged.min_by_key(|(_, other)| other.is_none())
    }
}
