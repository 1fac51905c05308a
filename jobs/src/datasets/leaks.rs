//! Keeps traces of the evaluation tasks, and of the tasks that RL holds out, out of SFT.
//!
//! A trace does not contain its task, so the task has to be recognised: by the trace's `task_id`, by
//! the row key that `distill` recorded, by its prompt, or by the grids in its prompt.

use std::collections::{BTreeSet, HashMap};
use std::sync::OnceLock;

use anyhow::Result;
use arc_data::puzzles::{Problem, TaskIndex, TextIndex};
use arc_data::traces::{Conversation, Message, Rejection};
use arc_envs::{EnvTask, PUZZLES, PromptIndex, ROW_KEY, TaskSource, TrainedTasks, prompt_key};
use arc_settings::Overlaps;
use parking_lot::Mutex;

use super::tasks::{Datasets, OverlapsById, puzzle_index};

/// Screens traces on many threads, and reports on all of them at the end.
pub(super) struct LeakCheck<'a> {
    datasets: Datasets<'a>,
    eval_tasks: Vec<EnvTask>,
    evaluated: Recogniser,
    held_out: Recogniser,
    /// Whether a prompt is enough to recognise every evaluation task. If so, a trace of an unknown
    /// task has been fully checked too.
    prompts_suffice: bool,
    lists: PuzzleLists,
    findings: Mutex<Findings>,
}

/// Recognises the traces of one set of tasks.
struct Recogniser {
    by_pairs: TaskIndex,
    by_prompt: PromptIndex,
    by_grids: TextIndex,
}

/// The puzzles of one list by their ids. The list is read when it is first needed.
type LazyPuzzles = OnceLock<HashMap<String, Problem>>;

/// The lists in which a trace's `task_id` is looked up.
#[derive(Default)]
struct PuzzleLists {
    distill: LazyPuzzles,
    rl: LazyPuzzles,
    arc_agi_1: LazyPuzzles,
    arc_agi_2: LazyPuzzles,
}

#[derive(Default)]
struct Findings {
    /// For each `task_id` that has been looked up, its puzzle if one was found.
    puzzles: HashMap<String, Option<Problem>>,
    /// The ids of the puzzles whose traces passed.
    kept_ids: BTreeSet<String>,
    /// The tasks of the traces that overlap evaluation tasks.
    leaks: OverlapsById,
    /// The row keys and prompts of the traces that passed.
    trained: TrainedTasks,
    /// The number of traces of unknown tasks, which could be checked only by their prompts.
    unchecked: usize,
}

impl Recogniser {
    fn new(datasets: Datasets, tasks: &[EnvTask]) -> Result<Self> {
        let mut by_grids = TextIndex::default();
        for puzzle in tasks.iter().filter_map(|task| task.puzzle()) {
            by_grids.add(puzzle);
        }
        let by_prompt = datasets.prompt_index(tasks)?;
        Ok(Self { by_pairs: puzzle_index(tasks), by_prompt, by_grids })
    }

    /// The id of the task in this set that a trace overlaps. `puzzle` is the trace's own task, if it
    /// is known.
    fn task_of(&self, trace: &Conversation, puzzle: Option<&Problem>) -> Option<String> {
        if let Some(puzzle) = puzzle
            && let Some(overlap) = self.by_pairs.each_overlap(puzzle).next()
        {
            return Some(overlap.id.to_owned());
        }
        if let Some(id) = self.by_prompt.task_of(trace) {
            return Some(id.clone());
        }
        let (prompt, _) = trace.prompt_and_completion();
        prompt.iter().find_map(|message| match message {
            Message::User(text) => self.by_grids.find(text).cloned(),
            _ => None,
        })
    }
}

impl<'a> LeakCheck<'a> {
    pub(super) fn new(datasets: Datasets<'a>, held_out: &[EnvTask]) -> Result<Self> {
        let eval_tasks = datasets.eval_tasks()?;
        let evaluated = Recogniser::new(datasets, &eval_tasks)?;
        let has_puzzles = eval_tasks.iter().any(|task| task.puzzle().is_some());
        let prompts_suffice =
            eval_tasks.is_empty() || (!has_puzzles && evaluated.by_prompt.knows_all_prompts());
        Ok(Self {
            datasets,
            eval_tasks,
            evaluated,
            held_out: Recogniser::new(datasets, held_out)?,
            prompts_suffice,
            lists: PuzzleLists::default(),
            findings: Mutex::default(),
        })
    }

    /// Rejects a trace of a held-out task, and a trace of an evaluation task if `eval.overlaps`
    /// excludes those. If it refuses them, [`LeakCheck::finish`] fails.
    pub(super) fn screen(&self, trace: &Conversation) -> Result<(), Rejection> {
        let mut findings = self.findings.lock();
        let Findings { puzzles, kept_ids, leaks, trained, unchecked } = &mut *findings;

        // A trace with a row key is not of a puzzle, whatever its id.
        let row_key = trace.metadata.get(ROW_KEY).and_then(|key| key.as_str());
        let task_id = trace.task_id().filter(|_| row_key.is_none());
        let puzzle = match task_id.clone() {
            Some(id) => puzzles.entry(id).or_insert_with_key(|id| self.find_puzzle(id)).as_ref(),
            None => None,
        };

        if let Some(eval_id) = self.evaluated.task_of(trace, puzzle) {
            let own_id = puzzle.map_or(&eval_id, |puzzle| &puzzle.id);
            leaks.insert(own_id.clone(), eval_id.clone());
            if self.datasets.config.eval.overlaps == Overlaps::Exclude {
                let detail = format!("its task overlaps {eval_id}");
                return Err(Rejection::new("evaluation task", detail));
            }
        } else if row_key.is_none() && puzzle.is_none() && !self.prompts_suffice {
            *unchecked += 1;
        }

        if let Some(held_out_id) = self.held_out.task_of(trace, puzzle) {
            let detail = format!("`rl.validation` holds out {held_out_id}");
            return Err(Rejection::new("held-out task", detail));
        }

        // The trace has passed. Its task is recorded by the most exact key that is known.
        if let Some(key) = row_key {
            trained.row_keys.insert(key.to_owned());
        } else if let Some(id) = task_id.filter(|_| puzzle.is_some()) {
            kept_ids.insert(id);
        } else {
            let (prompt, _) = trace.prompt_and_completion();
            trained.prompts.extend(prompt_key(prompt));
        }
        Ok(())
    }

    /// Reports or refuses the leaks, and returns the tasks whose traces passed.
    pub(super) fn finish(self) -> Result<TrainedTasks> {
        let Findings { mut puzzles, kept_ids, leaks, mut trained, unchecked } =
            self.findings.into_inner();
        self.datasets.report_overlaps("tasks of the traces", &leaks)?;
        if unchecked > 0 {
            self.datasets.progress.warn(format!(
                "{unchecked} traces were compared with `eval.tasks` only by their prompts, which \
                 misses a turned or recoloured copy: they have no `task_id`, or one that neither the \
                 config's tasks nor ARC's have"
            ));
        }

        trained.puzzles = kept_ids.iter().filter_map(|id| puzzles.remove(id).flatten()).collect();
        if self.datasets.config.eval.overlaps == Overlaps::Allow {
            // Adds the evaluation puzzles whose traces were recognised only by their prompts or grids.
            for puzzle in self.eval_tasks.iter().filter_map(|task| task.puzzle()) {
                if leaks.contains_key(&puzzle.id) && !kept_ids.contains(&puzzle.id) {
                    trained.puzzles.push(puzzle.clone());
                }
            }
        }
        Ok(trained)
    }

    /// The puzzle that a trace's `task_id` names.
    ///
    /// Ids such as `17` recur between files, so `distill.tasks` takes precedence. Otherwise the id may
    /// mean any puzzle that has it. To be safe, a puzzle that overlaps `eval.tasks` is then assumed.
    fn find_puzzle(&self, id: &str) -> Option<Problem> {
        let config = self.datasets.config;
        if let Some(puzzle) = self.look_up(id, &self.lists.distill, &config.distill.tasks) {
            return Some(puzzle);
        }

        let eval_puzzles = self.eval_tasks.iter().filter_map(|task| task.puzzle());
        let mut candidates: Vec<Problem> =
            eval_puzzles.filter(|puzzle| puzzle.id == id).cloned().collect();
        candidates.extend(self.look_up(id, &self.lists.rl, &config.rl.tasks));

        let looks_like_arc_id = id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if looks_like_arc_id {
            let dataset =
                |name: &str| [TaskSource { env: Some(PUZZLES.to_owned()), ..name.into() }];
            candidates.extend(self.look_up(id, &self.lists.arc_agi_1, &dataset("arc-agi-1")));
            candidates.extend(self.look_up(id, &self.lists.arc_agi_2, &dataset("arc-agi-2")));
        }

        let leaks =
            |puzzle: &Problem| self.evaluated.by_pairs.each_overlap(puzzle).next().is_some();
        let chosen = candidates.iter().position(leaks).unwrap_or(0);
        candidates.into_iter().nth(chosen)
    }

    /// Looks for `id` in `list`, which is filled from `sources` on first use. A list that cannot be
    /// read counts as empty: the stage that plays it reports the error.
    fn look_up(&self, id: &str, list: &LazyPuzzles, sources: &[TaskSource]) -> Option<Problem> {
        let read_list = || {
            let tasks = self.datasets.load_tasks(sources).unwrap_or_default();
            let puzzles = tasks.into_iter().filter_map(|(_, task)| task.puzzle().cloned());
            puzzles.map(|puzzle| (puzzle.id.clone(), puzzle)).collect()
        };
        list.get_or_init(read_list).get(id).cloned()
    }
}
