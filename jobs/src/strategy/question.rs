//! A puzzle without its answers, and its augmented copies.

use anyhow::Result;
use arc_data::puzzles::{Problem, Variation};
use arc_envs::EnvTask;
use arc_rewards::Attempt;

use super::plan::View;
use crate::eval_sampler::EvalSampler;
use crate::journal::key_of;

/// All that a strategy may know of a task.
pub(crate) struct Question {
    pub(crate) problem: Problem,
    /// The key that the journal stores the task's episodes under.
    pub(super) key: String,
    pub(super) prompt_tokens: usize,
    /// The name of the task's environment.
    env: Option<String>,
    run_seed: u64,
}

impl Question {
    /// A question for each of `tasks` that is a puzzle.
    pub(crate) fn all(tasks: &[EnvTask], sampler: &EvalSampler) -> Result<Vec<Self>> {
        let puzzle_tasks: Vec<_> = tasks.iter().filter(|task| task.puzzle().is_some()).collect();
        let prompt_lengths = sampler.environments.prompt_lengths(puzzle_tasks.clone())?;

        let mut questions = Vec::new();
        for (task, prompt_tokens) in puzzle_tasks.into_iter().zip(prompt_lengths) {
            let problem = task.puzzle().expect("only puzzles were kept");
            questions.push(Self {
                problem: Problem { answers: None, ..problem.clone() },
                key: key_of(task, sampler.job.budget.max_calls),
                prompt_tokens,
                env: task.env.clone(),
                run_seed: sampler.run.seed(),
            });
        }
        Ok(questions)
    }

    /// The task without augmentation.
    pub(super) fn original(&self) -> EnvTask {
        self.shown(View::Original(0))
    }

    /// The task as an episode with this view sees it.
    pub(super) fn shown(&self, view: View) -> EnvTask {
        let problem = match view {
            View::Original(_) => self.problem.clone(),
            View::Copy(number) => Variation::default().copy(&self.problem, number, self.run_seed),
        };
        EnvTask::new(self.env.clone(), problem)
    }

    /// Turns an attempt at the task as [`Question::shown`] into an attempt at the original task.
    pub(super) fn undo_augmentation(&self, view: View, mut attempt: Attempt) -> Attempt {
        let View::Copy(number) = view else { return attempt };
        let augmentation =
            Variation::default().augmentation(&self.problem.id, number, self.run_seed);

        let inverse = augmentation.inverse();
        for grid in attempt.predictions.iter_mut().flatten() {
            *grid = inverse.grid(grid);
        }
        attempt
    }
}
