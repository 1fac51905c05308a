//! Keeps traces of the evaluation tasks, and of those that RL holds out, out of SFT.

use arc_envs::TrainedTasks;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::OnceLock;

use anyhow::Result;
use arc_data::puzzles::{Problem, TaskIndex, TextIndex};
use arc_data::traces::{Conversation, Message, Rejection};
use arc_envs::{EnvTask, PUZZLES, PromptIndex, ROW_KEY, TaskSource, prompt_key};
use arc_settings::Overlaps;
use parking_lot::Mutex;

use crate::datasets::{Datasets, puzzle_index};

/// Finds the task of each trace by its `task_id`, its row's key, its prompt, or the grids in that.
pub(crate) struct TraceCheck<'a> {
    datasets: Datasets<'a>,
    evaluated_tasks: Vec<EnvTask>,
    evaluated: Recogniser,
    held_out: Recogniser,
    /// Then a trace without any id has been checked too.
    prompts_suffice: bool,
    /// By id: `distill.tasks`, `rl.tasks`, and the two ARC datasets. Read when first needed.
    lists: [OnceLock<HashMap<String, Problem>>; 4],
    findings: Mutex<Findings>,
}

/// Knows the traces of some tasks.
struct Recogniser {
    by_pairs: TaskIndex,
    by_prompt: PromptIndex,
    by_grids: TextIndex,
}

#[derive(Default)]
struct Findings {
    /// The puzzle that each id was found to be.
    puzzles: HashMap<String, Option<Problem>>,
    /// The ids of those whose traces are kept.
    kept: BTreeSet<String>,
    /// The evaluation task that each of the traces' tasks overlaps.
    leaks: BTreeMap<String, String>,
    trained: TrainedTasks,
    unchecked: usize,
}

impl Recogniser {
    fn new(datasets: Datasets, tasks: &[EnvTask]) -> Result<Self> {
        let mut by_grids = TextIndex::default();
        tasks.iter().filter_map(|task| task.puzzle()).for_each(|puzzle| by_grids.add(puzzle));
        let by_prompt = datasets.prompt_index(tasks)?;
        Ok(Self { by_pairs: puzzle_index(tasks), by_prompt, by_grids })
    }

    /// The id of the task that a trace overlaps. `puzzle` is the trace's own, if that is known.
    fn task_of(&self, trace: &Conversation, puzzle: Option<&Problem>) -> Option<String> {
        let by_pairs = || Some(self.by_pairs.each_overlap(puzzle?).next()?.id.to_owned());
        let by_grids = || {
            trace.prompt_and_completion().0.iter().find_map(|message| match message {
                Message::User(text) => self.by_grids.find(text),
                _ => None,
            })
        };
        by_pairs().or_else(|| self.by_prompt.task_of(trace).or_else(by_grids).cloned())
    }
}

impl<'a> TraceCheck<'a> {
    pub(crate) fn new(datasets: Datasets<'a>, held_out: &[EnvTask]) -> Result<Self> {
        let evaluated_tasks = datasets.eval_tasks()?;
        let evaluated = Recogniser::new(datasets, &evaluated_tasks)?;
        let has_puzzles = evaluated_tasks.iter().any(|task| task.puzzle().is_some());
        let prompts_suffice =
            evaluated_tasks.is_empty() || (!has_puzzles && evaluated.by_prompt.knows_all_prompts());
        Ok(Self {
            datasets,
            evaluated_tasks,
            evaluated,
            held_out: Recogniser::new(datasets, held_out)?,
            prompts_suffice,
            lists: Default::default(),
            findings: Mutex::default(),
        })
    }

    pub(crate) fn screen(&self, trace: &Conversation) -> Result<(), Rejection> {
        let mut findings = self.findings.lock();
        let Findings { puzzles, kept, leaks, trained, unchecked } = &mut *findings;
        let row_key = trace.metadata.get(ROW_KEY).and_then(|key| key.as_str());
        let id = trace.task_id().filter(|_| row_key.is_none());
        let puzzle = id
            .clone()
            .and_then(|id| puzzles.entry(id).or_insert_with_key(|id| self.find(id)).as_ref());
        if let Some(other) = self.evaluated.task_of(trace, puzzle) {
            let own = puzzle.map_or(&other, |puzzle| &puzzle.id);
            leaks.insert(own.clone(), other.clone());
            if self.datasets.config.eval.overlaps == Overlaps::Exclude {
                return Err(Rejection::new(
                    "evaluation task",
                    format!("its task overlaps {other}"),
                ));
            }
        } else if row_key.is_none() && puzzle.is_none() && !self.prompts_suffice {
            *unchecked += 1;
        }
        if let Some(other) = self.held_out.task_of(trace, puzzle) {
            let detail = format!("`rl.validation` holds out {other}");
            return Err(Rejection::new("held-out task", detail));
        }
        match (row_key, id.filter(|_| puzzle.is_some())) {
            (Some(key), _) => trained.row_keys.extend([key.to_owned()]),
            (None, Some(id)) => kept.extend([id]),
            (None, None) => trained.prompts.extend(prompt_key(trace.prompt_and_completion().0)),
        }
        Ok(())
    }

    /// Refuses or reports what was found, and returns the tasks whose traces passed.
    pub(crate) fn finish(self) -> Result<TrainedTasks> {
        let Findings { mut puzzles, kept, leaks, mut trained, unchecked } =
            self.findings.into_inner();
        self.datasets.report_overlaps("tasks of the traces", &leaks)?;
        if unchecked > 0 {
            self.datasets.progress.warn(format!(
                "{unchecked} traces were compared with `eval.tasks` only by their prompts, which \
                 misses a turned or recoloured copy: they have no `task_id`, or one that neither the \
                 config's tasks nor ARC's have"
            ));
        }
        trained.puzzles = kept.iter().filter_map(|id| puzzles.remove(id)?).collect();
        // Those that were recognised only by their prompts or grids.
        if self.datasets.config.eval.overlaps == Overlaps::Allow {
            let evaluated = self.evaluated_tasks.iter().filter_map(|task| task.puzzle());
            let leaked =
                evaluated.filter(|it| leaks.contains_key(&it.id) && !kept.contains(&it.id));
            trained.puzzles.extend(leaked.cloned());
        }
        Ok(trained)
    }

    /// Ids such as `17` recur between files, so `distill.tasks` takes precedence.
    /// Otherwise the id may mean any task that has it, and one that overlaps is assumed.
    fn find(&self, id: &str) -> Option<Problem> {
        let config = self.datasets.config;
        let look_in = |list: usize, sources: &[TaskSource]| {
            // A list that cannot be read is the concern of the stage that plays it.
            let load = || {
                let tasks = self.datasets.load_tasks(sources).into_iter().flatten();
                let puzzles = tasks.filter_map(|(_, task)| task.puzzle().cloned());
                puzzles.map(|puzzle| (puzzle.id.clone(), puzzle)).collect()
            };
            self.lists[list].get_or_init(load).get(id).cloned()
        };
        let mut candidates: Vec<Problem> = look_in(0, &config.distill.tasks).into_iter().collect();
        if candidates.is_empty() {
            candidates.extend(
                self.evaluated_tasks
                    .iter()
                    .filter_map(|task| task.puzzle())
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
        let is_apart = |task: &Problem| self.evaluated.by_pairs.each_overlap(task).next().is_none();
        candidates.into_iter().min_by_key(is_apart)
    }
}
