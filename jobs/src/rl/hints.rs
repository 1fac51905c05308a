//! Decides how much of its known solution each task's episodes are given.
//!
//! The aim is the shortest hint with which some episodes pass, and some fail. A hint grows after a
//! group in which none passes, and shrinks after one in which most do. Its stride shortens when it
//! turns round, so that it settles even where a few tokens make all the difference.

use std::collections::{BTreeMap, BTreeSet};

use arc_settings::HintSettings;
use serde::{Deserialize, Serialize};

use super::groups::Groups;
use crate::datasets::Solutions;

const STRIDE_AFTER_TURNING: f64 = 0.5;
const STRIDE_AFTER_GOING_ON: f64 = 1.5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Hints {
    /// The tasks that have had a hint, by id.
    tasks: BTreeMap<String, TaskHint>,
    /// The tasks that have never had a hint, and whose last group had a success. One failed group of
    /// such a task may be bad luck.
    lately_solved: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct TaskHint {
    /// The share of the solution that the next group is given, from 0 to 1.
    share: f64,
    /// The last change of the share, before it was kept from passing 0 or 1.
    last_change: f64,
    /// Whether the last group failed although it had the whole solution.
    is_exhausted: bool,
}

/// How one group of a task with a solution went.
struct Trial<'a> {
    task_id: &'a str,
    solution_tokens: usize,
    hint_share: f64,
    pass_rate: f64,
}

impl Hints {
    pub(super) fn share(&self, task_id: &str) -> f64 {
        self.tasks.get(task_id).map_or(0.0, |hint| hint.share)
    }

    /// Whether the task has a hint that gives mixed groups, or may yet come to.
    pub(super) fn is_promising(&self, task_id: &str) -> bool {
        self.tasks.get(task_id).is_some_and(|hint| hint.share > 0.0 && !hint.is_exhausted)
    }

    /// Adjusts the hints to a step's groups. Returns the number of hints that have changed, and so may
    /// make a group mixed that was not.
    pub(super) fn learn(
        &mut self,
        groups: &Groups,
        solutions: &Solutions,
        settings: &HintSettings,
    ) -> usize {
        // The config of a resumed run may name other traces, or none.
        self.tasks.retain(|task_id, _| solutions.contains_key(task_id));

        let mut changed = 0;
        for group in groups.all.iter().filter(|group| !group.episodes.is_empty()) {
            let Some(solution) = solutions.get(&group.task_id) else { continue };
            let solved = group.episodes.iter().filter(|it| it.episode.outcome.is_solved()).count();
            let trial = Trial {
                task_id: &group.task_id,
                solution_tokens: solution.tokens(),
                hint_share: group.hint_share,
                pass_rate: solved as f64 / group.episodes.len() as f64,
            };

            changed += usize::from(self.adjust(&trial, settings));
        }
        changed
    }

    /// Returns whether the task's hint has changed.
    fn adjust(&mut self, trial: &Trial, settings: &HintSettings) -> bool {
        if let Some(hint) = self.tasks.get_mut(trial.task_id) {
            // A group that began before the hint last changed says nothing of the present hint.
            return hint.share == trial.hint_share && hint.adjust(trial, settings.max_change);
        }
        if trial.pass_rate > 0.0 {
            self.lately_solved.insert(trial.task_id.to_owned());
            return false;
        }
        if self.lately_solved.remove(trial.task_id) {
            return false;
        }

        let share = self.mean_share().unwrap_or(settings.first_share);
        let hint = TaskHint { share, last_change: settings.max_change, is_exhausted: false };
        self.tasks.insert(trial.task_id.to_owned(), hint);
        true
    }

    /// The mean over the tasks that have a hint now, if any has.
    fn mean_share(&self) -> Option<f64> {
        let shares: Vec<f64> =
            self.tasks.values().map(|hint| hint.share).filter(|share| *share > 0.0).collect();
        (!shares.is_empty()).then(|| shares.iter().sum::<f64>() / shares.len() as f64)
    }
}

impl TaskHint {
    /// Returns whether the hint has changed. Going to and fro over one token does not count.
    fn adjust(&mut self, trial: &Trial, max_change: f64) -> bool {
        self.is_exhausted = trial.pass_rate == 0.0 && self.share == 1.0;
        let direction: f64 = if trial.pass_rate == 0.0 {
            1.0
        } else if trial.pass_rate > 0.5 {
            -1.0
        } else {
            return false;
        };

        let goes_on = direction == self.last_change.signum();
        let factor = if goes_on { STRIDE_AFTER_GOING_ON } else { STRIDE_AFTER_TURNING };
        let one_token = 1.0 / trial.solution_tokens as f64;
        let stride = (factor * self.last_change.abs()).min(max_change).max(one_token);

        let is_stuck = !goes_on && self.last_change.abs() <= one_token;
        let before = self.share;
        self.last_change = direction * stride;
        self.share = (self.share + self.last_change).clamp(0.0, 1.0);
        self.share != before && !is_stuck
    }
}

#[cfg(test)]
mod tests {
    use arc_settings::HintSettings;

    use super::{Hints, Trial};

    /// Plays a group of a task whose solution has 100 tokens, and returns the task's next share.
    fn play(hints: &mut Hints, task_id: &str, pass_rate: impl Fn(f64) -> f64) -> f64 {
        let hint_share = hints.share(task_id);
        let trial =
            Trial { task_id, solution_tokens: 100, hint_share, pass_rate: pass_rate(hint_share) };
        hints.adjust(&trial, &HintSettings::default());
        hints.share(task_id)
    }

    #[test]
    fn a_hint_settles_in_any_narrow_range_that_gives_mixed_groups() {
        for start in (2..95).map(|percent| f64::from(percent) / 100.0) {
            let mixed = start..start + 0.03;
            let pass_rate = |share: f64| match share {
                _ if mixed.contains(&share) => 0.25,
                _ if share < start => 0.0,
                _ => 1.0,
            };
            let mut hints = Hints::default();
            let shares: Vec<f64> = (0..20).map(|_| play(&mut hints, "task", pass_rate)).collect();
            assert!(mixed.contains(&shares[19]), "{mixed:?}: {shares:?}");
        }
    }

    #[test]
    fn a_hint_shrinks_to_nothing_once_its_task_is_learnt() {
        let mut hints = Hints::default();
        assert_eq!(play(&mut hints, "task", |_| 0.0), 0.5);

        let shares: Vec<f64> = (0..4).map(|_| play(&mut hints, "task", |_| 1.0)).collect();
        assert_eq!(shares, [0.375, 0.1875, 0.0, 0.0]);
        assert!(!hints.is_promising("task"));
    }

    #[test]
    fn a_task_that_was_just_solved_gets_a_hint_only_after_two_failed_groups() {
        let mut hints = Hints::default();
        let shares = [0.25, 0.0, 0.0].map(|pass_rate| play(&mut hints, "task", |_| pass_rate));
        assert_eq!(shares, [0.0, 0.0, 0.5]);
    }

    #[test]
    fn a_task_that_fails_with_its_whole_solution_stops_being_promising() {
        let mut hints = Hints::default();
        let shares = [(); 3].map(|()| play(&mut hints, "task", |_| 0.0));
        assert_eq!(shares, [0.5, 0.75, 1.0]);
        assert!(hints.is_promising("task"));

        play(&mut hints, "task", |_| 0.0);
        assert!(!hints.is_promising("task"));
    }

    #[test]
    fn a_hint_stops_counting_as_changed_where_one_token_turns_failure_into_success() {
        let mut hints = Hints::default();
        let mut changes = Vec::new();
        for _ in 0..40 {
            let hint_share = hints.share("task");
            let pass_rate = f64::from(hint_share > 0.83);
            let trial = Trial { task_id: "task", solution_tokens: 100, hint_share, pass_rate };
            changes.push(hints.adjust(&trial, &HintSettings::default()));
        }
        assert_eq!(changes[..4], [true; 4]);
        assert_eq!(changes[30..], [false; 10]);
    }

    #[test]
    fn a_first_hint_is_as_long_as_those_of_the_other_tasks() {
        let mut hints = Hints::default();
        play(&mut hints, "early", |_| 0.0);
        play(&mut hints, "early", |_| 0.0);
        assert_eq!(play(&mut hints, "late", |_| 0.0), 0.75);
    }
}
