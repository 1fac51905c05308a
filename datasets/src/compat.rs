//! Items of earlier releases.
#![expect(deprecated, reason = "each names its successor")]

use std::path::Path;

use anyhow::Result;
use arc_puzzles::Task;
use arc_rollout::{Harness, Policy, PuzzleRunner, SeededPuzzle};
use serde_json::{Map, Value};

use crate::distill::{Collection, TraceCollector, Yield};

#[deprecated(note = "use `Collection`")]
pub struct Attempts<'a> {
    pub tasks: &'a [Task],
    pub attempts: u64,
    pub traces_per_task: usize,
    pub seed: u64,
    pub player: String,
    pub metadata: Map<String, Value>,
    pub if_forced: Map<String, Value>,
}

#[deprecated(note = "use `TraceCollector`, which serves any environment")]
pub struct Distillation<'a> {
    collector: TraceCollector,
    tasks: &'a [Task],
    seed: u64,
}

impl<'a> Distillation<'a> {
    pub fn open(
        plan: Attempts<'a>,
        harness: Harness,
        traces: &Path,
        misses: &Path,
    ) -> Result<Self> {
        let Attempts { tasks, attempts, traces_per_task, seed, player, metadata, if_forced } = plan;
        let (task_ids, harness) =
            (tasks.iter().map(|task| task.id.clone()).collect(), harness.record());
        let plan = Collection {
            task_ids,
            attempts,
            min_reward: None,
            traces_per_task,
            seed,
            player,
            harness,
            metadata,
            if_forced,
        };
        Ok(Self { collector: TraceCollector::open(plan, traces, misses)?, tasks, seed })
    }

    pub fn open_games(&self, attempt: u64) -> Vec<(&'a Task, SeededPuzzle<'a>)> {
        let open = self.collector.open_tasks(attempt).into_iter().map(|place| &self.tasks[place]);
        open.map(|task| (task, self.game(task, attempt))).collect()
    }

    pub fn game(&self, task: &'a Task, attempt: u64) -> SeededPuzzle<'a> {
        SeededPuzzle::new(&task.id, &task.puzzle, &[self.seed, attempt])
    }

    pub fn play(
        &mut self,
        attempt: u64,
        runner: PuzzleRunner,
        teacher: &dyn Policy,
        mut report: impl FnMut(&SeededPuzzle, Option<anyhow::Error>, Yield),
    ) -> Result<()> {
        let games: Vec<_> = self.tasks.iter().map(|task| self.game(task, attempt)).collect();
        let tasks: Vec<_> = self.tasks.iter().map(|task| runner.task(task)).collect();
        let report = |(place, _): (usize, u64), error, tally| report(&games[place], error, tally);
        self.collector.play(attempt, (runner.episodes(), &tasks), teacher, report)
    }

    pub fn tally(&self) -> Yield {
        self.collector.tally()
    }
}
