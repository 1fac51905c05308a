//! How a checkpoint did on one task, from its episodes.

use arc_data::puzzles::Problem;
use arc_envs::EnvTask;
use arc_rewards::{
    ATTEMPTS, Attempt, Choice, Guesses, pass_at_of_counts, right_counts, task_score,
};
use arc_rollout::Ending;
use arc_runfolder::TaskScore;

use crate::journal::{Effort, Played};

#[derive(Default)]
pub(super) struct TaskResult {
    pub(super) id: String,
    /// A puzzle's two attempts.
    pub(super) guesses: Guesses,
    pub(super) score: Option<f64>,
    pub(super) reward: Option<f64>,
    /// How many episodes got each test output right, or passed a row. `None` without answers.
    right: Option<Vec<usize>>,
    pub(super) endings: Vec<Ending>,
    pub(super) efforts: Vec<Effort>,
    pub(super) fits_but_wrong: usize,
    pub(super) failed: usize,
}

impl TaskResult {
    /// `samples` has `None` for an episode that we failed to play.
    pub(super) fn of(task: &EnvTask, samples: &[Option<&Played>], choice: Choice) -> Self {
        let played: Vec<&Played> = samples.iter().flatten().copied().collect();
        let rewards: Vec<f64> = played.iter().filter_map(|each| each.reward).collect();
        Self {
            id: task.id().to_owned(),
            reward: (!rewards.is_empty())
                .then(|| rewards.iter().sum::<f64>() / rewards.len() as f64),
            endings: played.iter().map(|each| each.ending).collect(),
            efforts: played.iter().map(|each| each.effort).collect(),
            failed: samples.len() - played.len(),
            ..match task.puzzle() {
                Some(puzzle) => Self::of_puzzle(puzzle, &played, choice),
                None => Self {
                    score: Some(played.iter().take(ATTEMPTS).any(|each| each.has_passed).into()),
                    right: Some(vec![played.iter().filter(|each| each.has_passed).count()]),
                    ..Self::default()
                },
            }
        }
    }

    /// `None` without answers, or with fewer episodes.
    pub(super) fn pass_at(&self, k: usize) -> Option<f64> {
        pass_at_of_counts(k, self.endings.len(), self.right.as_ref()?)
    }

    /// pass@k for each power of two up to `eval.samples`, and for that number.
    pub(super) fn reported_passes(&self) -> impl Iterator<Item = (usize, f64)> {
        let samples = self.endings.len() + self.failed;
        let reported = (1..=samples).filter(move |k| k.is_power_of_two() || *k == samples);
        reported.filter_map(|k| Some((k, self.pass_at(k)?)))
    }

    pub(super) fn task_score(&self) -> TaskScore {
        let mut scores = TaskScore::default();
        (scores.score, scores.pass_at_1, scores.reward) =
            (self.score, self.pass_at(1), self.reward);
        scores
    }

    fn of_puzzle(task: &Problem, played: &[&Played], choice: Choice) -> Self {
        let attempts: Vec<&Attempt> =
            played.iter().filter_map(|each| each.attempt.as_ref()).collect();
        let guesses = choice.choose(&attempts, task.puzzle.test_inputs.len());
        let Some(answers) = &task.answers else { return Self { guesses, ..Self::default() } };
        let predictions: Vec<_> = attempts.iter().map(|attempt| &attempt.predictions[..]).collect();
        let fitting = attempts.iter().filter(|attempt| attempt.train_fit);
        Self {
            score: Some(task_score(answers, &[&guesses[0], &guesses[1]])),
            guesses,
            right: Some(right_counts(answers, &predictions)),
            fits_but_wrong: fitting.filter(|attempt| attempt.reward(answers) < 1.0).count(),
            ..Self::default()
        }
    }
}
