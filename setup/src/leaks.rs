//! Keeps traces of the evaluation tasks out of SFT.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use anyhow::Result;
use arc_puzzles::{Problem, Task, TaskIndex};
use arc_settings::{Overlaps, TaskSource};
use arc_traces::{Conversation, Rejection};
use parking_lot::Mutex;

use crate::datasets::Datasets;

/// Finds the task of each trace by its `task_id`, and compares that with the evaluation tasks.
pub(crate) struct TraceCheck<'a> {
    datasets: Datasets<'a>,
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
    pub(crate) fn new(datasets: Datasets<'a>) -> Result<Self> {
        let evaluated = datasets.eval_tasks()?;
        let index = TaskIndex::of(&evaluated);
        let (lists, findings) = Default::default();
        Ok(Self { datasets, evaluated, index, lists, findings })
    }

    pub(crate) fn screen(&self, trace: &Conversation) -> Result<(), Rejection> {
        let mut findings = self.findings.lock();
        let Findings { tasks, unchecked } = &mut *findings;
        let found = trace
            .task_id()
            .and_then(|id| tasks.entry(id).or_insert_with_key(|id| self.find(id)).as_ref());
        match found {
            None => *unchecked += 1,
            Some((_, Some(other))) if self.datasets.config.eval.overlaps == Overlaps::Exclude => {
                let detail = format!("its task overlaps {other}");
                return Err(Rejection::new("evaluation task", detail));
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
        self.datasets.report_overlaps("tasks of the traces", &leaks.collect())?;
        if unchecked > 0 {
            self.datasets.progress.warn(format!(
                "{unchecked} traces are unchecked against `eval.tasks`: they have no `task_id`, or \
                 one that neither the config's tasks nor ARC's have"
            ));
        }
        let keeps_all = self.datasets.config.eval.overlaps == Overlaps::Allow;
        let kept = found.into_iter().filter(|(_, other)| keeps_all || other.is_none());
        Ok(kept.map(|(task, _)| task).collect())
    }

    /// Ids such as `17` recur between files, so `distill.tasks` takes precedence.
    /// Otherwise the id may mean any task that has it, and one that overlaps is assumed.
    fn find(&self, id: &str) -> Option<(Problem, Option<String>)> {
        let config = self.datasets.config;
        let look_in = |list: usize, sources: &[TaskSource]| {
            // A list that cannot be read is the concern of the stage that plays it.
            let load = || {
                let tasks = self.datasets.load_tasks(sources).into_iter().flatten();
                tasks.map(|task| (task.id.clone(), task)).collect()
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
            let other = self.index.each_overlap(&task).next().map(|overlap| overlap.id.to_owned());
            (task, other)
        });
        judged.min_by_key(|(_, other)| other.is_none())
    }
}
