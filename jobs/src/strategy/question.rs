//! A puzzle without its answers, and its augmented copies.

use anyhow::Result;
use arc_data::puzzles::{Problem, Variation};
use arc_envs::EnvTask;
use arc_rewards::Attempt;

use super::plan::View;
use crate::eval_sampler::EvalSampler;
use crate::journal::key_of;

pub(crate) struct Question {
    pub(crate) problem: Problem,
    pub(super) key: String,
    pub(super) prompt_tokens: usize,
    env: Option<String>,
    /// The run's.
    seed: u64,
}

impl Question {
    /// One for each of `tasks` that is a puzzle.
    pub(crate) fn all(tasks: &[EnvTask], sampler: &EvalSampler) -> Result<Vec<Self>> {
        let puzzles: Vec<_> =
            tasks.iter().filter_map(|task| Some((task, task.puzzle()?))).collect();
        let lengths =
            sampler.environments.prompt_lengths(puzzles.iter().map(|(task, _)| *task).collect())?;
        let question = |((task, problem), prompt_tokens): ((&EnvTask, &Problem), usize)| Self {
            problem: Problem { answers: None, ..problem.clone() },
            key: key_of(task, sampler.job.budget.max_calls),
            prompt_tokens,
            env: task.env.clone(),
            seed: sampler.run.seed(),
        };
        Ok(puzzles.into_iter().zip(lengths).map(question).collect())
    }

    pub(super) fn shown(&self, view: View) -> EnvTask {
        let problem = match view {
            View::Original(_) => self.problem.clone(),
            View::Copy(number) => Variation::default().copy(&self.problem, number, self.seed),
        };
        EnvTask::new(self.env.clone(), problem)
    }

    /// An attempt at [`Question::shown`], as one at the task itself.
    pub(super) fn turn_back(&self, view: View, mut attempt: Attempt) -> Attempt {
        if let View::Copy(number) = view {
            let inverse =
                Variation::default().augmentation(&self.problem.id, number, self.seed).inverse();
            attempt.predictions.iter_mut().flatten().for_each(|grid| *grid = inverse.grid(grid));
        }
        attempt
    }
}
