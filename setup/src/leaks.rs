//! Keeps traces of the evaluation tasks out of SFT.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::OnceLock;

use anyhow::Result;
use arc_envs::{Content, EnvTask, ROW_KEY, RowIndex};
use arc_puzzles::{Problem, TaskIndex};
use arc_settings::{Overlaps, PUZZLES, TaskSource};
use arc_traces::{Conversation, Rejection};
use parking_lot::Mutex;

use crate::datasets::{Datasets, puzzle_index};

/// Finds the puzzle of each trace by its `task_id`, and compares that with the evaluation tasks.
/// Evaluation rows are found by their keys or prompts.
pub(crate) struct TraceCheck<'a> {
    datasets: Datasets<'a>,
    evaluated: Vec<EnvTask>,
    index: TaskIndex,
    rows: RowIndex,
    /// Then a trace without any id has been checked too.
    prompts_suffice: bool,
    /// By id: `distill.tasks`, `rl.tasks`, and the two ARC datasets. Read when first needed.
    lists: [OnceLock<HashMap<String, Problem>>; 4],
    findings: Mutex<Findings>,
}

/// What a stage trains on, as far as that is known.
#[derive(Clone, Default)]
pub struct TrainedTasks {
    pub puzzles: Vec<Problem>,
    pub row_keys: BTreeSet<String>,
}

impl TrainedTasks {
    pub fn of(tasks: &[EnvTask]) -> Self {
        let puzzles = tasks.iter().filter_map(EnvTask::puzzle).cloned().collect();
        Self {
            puzzles,
            row_keys: tasks.iter().filter_map(|task| Some(task.row()?.key())).collect(),
        }
    }
}

#[derive(Default)]
struct Findings {
    /// The task that each id was found to be, and the evaluation task that it overlaps.
    tasks: BTreeMap<String, Option<(Problem, Option<String>)>>,
    /// The ids of the evaluation rows that traces are about.
    leaked_rows: BTreeSet<String>,
    /// Of the rows that traces say they are about.
    row_keys: BTreeSet<String>,
    unchecked: usize,
}

impl<'a> TraceCheck<'a> {
    pub(crate) fn new(datasets: Datasets<'a>) -> Result<Self> {
        let evaluated = datasets.eval_tasks()?;
        let (index, rows) = (puzzle_index(&evaluated), datasets.row_index(&evaluated)?);
        let has_puzzles = evaluated.iter().any(|task| task.puzzle().is_some());
        let prompts_suffice = evaluated.is_empty() || (!has_puzzles && rows.knows_all_prompts());
        let (lists, findings) = Default::default();
        Ok(Self { datasets, evaluated, index, rows, prompts_suffice, lists, findings })
    }

    pub(crate) fn screen(&self, trace: &Conversation) -> Result<(), Rejection> {
        let mut findings = self.findings.lock();
        let Findings { tasks, leaked_rows, row_keys, unchecked } = &mut *findings;
        let exclude = |other: &str| match self.datasets.config.eval.overlaps {
            Overlaps::Exclude => {
                Err(Rejection::new("evaluation task", format!("its task overlaps {other}")))
            }
            _ => Ok(()),
        };
        if let Some(row) = self.rows.row_of(trace) {
            leaked_rows.insert(row.clone());
            exclude(row)?;
        }
        let key = trace.metadata.get(ROW_KEY).and_then(|key| key.as_str());
        row_keys.extend(key.map(str::to_owned));
        if key.is_some() || self.prompts_suffice {
            return Ok(());
        }
        let found = trace
            .task_id()
            .and_then(|id| tasks.entry(id).or_insert_with_key(|id| self.find(id)).as_ref());
        match found {
            None => *unchecked += 1,
            Some((_, Some(other))) => exclude(other)?,
            Some(_) => {}
        }
        Ok(())
    }

    /// Refuses or reports what was found, and returns the tasks whose traces passed.
    pub(crate) fn finish(self) -> Result<TrainedTasks> {
        let Findings { tasks, leaked_rows, row_keys, unchecked } = self.findings.into_inner();
        let found: Vec<_> = tasks.into_values().flatten().collect();
        let leaks =
            found.iter().filter_map(|(task, other)| Some((task.id.clone(), other.clone()?)));
        let leaks = leaks.chain(leaked_rows.into_iter().map(|id| (id.clone(), id)));
        self.datasets.report_overlaps("tasks of the traces", &leaks.collect())?;
        if unchecked > 0 {
            self.datasets.progress.warn(format!(
                "{unchecked} traces are unchecked against `eval.tasks`: they have no `task_id`, or \
                 one that neither the config's tasks nor ARC's have"
            ));
        }
        let keeps_all = self.datasets.config.eval.overlaps == Overlaps::Allow;
        let kept = found.into_iter().filter(|(_, other)| keeps_all || other.is_none());
        Ok(TrainedTasks { puzzles: kept.map(|(task, _)| task).collect(), row_keys })
    }

    /// Ids such as `17` recur between files, so `distill.tasks` takes precedence.
    /// Otherwise the id may mean any task that has it, and one that overlaps is assumed.
    fn find(&self, id: &str) -> Option<(Problem, Option<String>)> {
        let config = self.datasets.config;
        let look_in = |list: usize, sources: &[TaskSource]| {
            // A list that cannot be read is the concern of the stage that plays it.
            let load = || {
                let tasks = self.datasets.load_tasks(sources).into_iter().flatten();
                let puzzles = tasks.filter_map(|(_, task)| match task.content {
                    Content::Puzzle(puzzle) => Some((puzzle.id.clone(), puzzle)),
                    Content::Row(_) => None,
                });
                puzzles.collect()
            };
            self.lists[list].get_or_init(load).get(id).cloned()
        };
        let mut candidates: Vec<Problem> = look_in(0, &config.distill.tasks).into_iter().collect();
        if candidates.is_empty() {
            candidates.extend(
                self.evaluated
                    .iter()
                    .filter_map(EnvTask::puzzle)
                    .filter(|task| task.id == id)
                    .cloned(),
            );
            candidates.extend(look_in(1, &config.rl.tasks));
            if id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                let named =
                    |name: &str| [TaskSource { env: Some(PUZZLES.to_owned()), ..name.into() }];
                candidates.extend(look_in(2, &named("arc-agi-1")));
                candidates.extend(look_in(3, &named("arc-agi-2")));
            }
        }
        let judged = candidates.into_iter().map(|task| {
            let other = self.index.each_overlap(&task).next().map(|overlap| overlap.id.to_owned());
            (task, other)
        });
        judged.min_by_key(|(_, other)| other.is_none())
    }
}
