//! How a checkpoint did on one task, computed from its episodes.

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
    /// A puzzle's two official attempts.
    pub(super) guesses: Guesses,
    /// The official score. `None` for a puzzle without answers.
    pub(super) score: Option<f64>,
    /// The mean reward of the episodes, if rewards have a scale of their own.
    pub(super) reward: Option<f64>,
    /// For each test output of a puzzle, the number of episodes that got it right. Any other task
    /// has a single count, of the episodes that passed. `None` for a puzzle without answers.
    right_counts: Option<Vec<usize>>,
    /// How each episode ended.
    pub(super) endings: Vec<Ending>,
    /// What each episode cost.
    pub(super) efforts: Vec<Effort>,
    /// The number of episodes whose program fits the training pairs, but not the test pairs.
    pub(super) fits_but_wrong: usize,
    /// The number of episodes that could not be played.
    pub(super) failed: usize,
}

impl TaskResult {
    /// `samples` has `None` for an episode that could not be played. `choice` says how a puzzle's
    /// two official attempts are picked from the episodes.
    pub(super) fn of(task: &EnvTask, samples: &[Option<&Played>], choice: Choice) -> Self {
        let episodes: Vec<&Played> = samples.iter().flatten().copied().collect();
        let graded = match task.puzzle() {
            Some(puzzle) => Self::grade_puzzle(puzzle, &episodes, choice),
            None => Self::grade_by_passes(&episodes),
        };

        let rewards: Vec<f64> = episodes.iter().filter_map(|episode| episode.reward).collect();
        let mean_reward = || rewards.iter().sum::<f64>() / rewards.len() as f64;
        Self {
            id: task.id().to_owned(),
            reward: (!rewards.is_empty()).then(mean_reward),
            endings: episodes.iter().map(|episode| episode.ending).collect(),
            efforts: episodes.iter().map(|episode| episode.effort).collect(),
            failed: samples.len() - episodes.len(),
            ..graded
        }
    }

    /// pass@k. It is `None` if the task has no answers, or fewer than `k` episodes.
    pub(super) fn pass_at(&self, k: usize) -> Option<f64> {
        pass_at_of_counts(k, self.endings.len(), self.right_counts.as_ref()?)
    }

    /// `k` and pass@k, for each power of two up to `eval.samples`, and for `eval.samples` itself.
    pub(super) fn reported_passes(&self) -> impl Iterator<Item = (usize, f64)> {
        let samples = self.endings.len() + self.failed;
        let reported = (1..=samples).filter(move |k| k.is_power_of_two() || *k == samples);
        reported.filter_map(|k| Some((k, self.pass_at(k)?)))
    }

    /// The task's entry in `result.json`.
    pub(super) fn task_score(&self) -> TaskScore {
        TaskScore { score: self.score, pass_at_1: self.pass_at(1), reward: self.reward }
    }

    /// Fills in the fields that come from comparing grids.
    fn grade_puzzle(task: &Problem, episodes: &[&Played], choice: Choice) -> Self {
        let attempts: Vec<&Attempt> =
            episodes.iter().filter_map(|episode| episode.attempt.as_ref()).collect();
        let guesses = choice.choose(&attempts, task.puzzle.test_inputs.len());
        let Some(answers) = &task.answers else { return Self { guesses, ..Self::default() } };

        let predictions: Vec<_> = attempts.iter().map(|attempt| &attempt.predictions[..]).collect();
        let fitting = attempts.iter().filter(|attempt| attempt.train_fit);
        Self {
            score: Some(task_score(answers, &[&guesses[0], &guesses[1]])),
            guesses,
            right_counts: Some(right_counts(answers, &predictions)),
            fits_but_wrong: fitting.filter(|attempt| attempt.reward(answers) < 1.0).count(),
            ..Self::default()
        }
    }

    /// Grades a task that is not a puzzle. Its first two episodes are its official attempts.
    fn grade_by_passes(episodes: &[&Played]) -> Self {
        let is_solved = episodes.iter().take(ATTEMPTS).any(|episode| episode.has_passed);
        let passed = episodes.iter().filter(|episode| episode.has_passed).count();
        Self { score: Some(is_solved.into()), right_counts: Some(vec![passed]), ..Self::default() }
    }
}
