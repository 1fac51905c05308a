//! Which episodes a strategy plays of a task. A task's episodes are numbered from 0, and are played
//! in that order.

use std::ops::Range;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_settings::{Config, Strategy};

/// The default cap on a task's episodes in a submission. It is high enough that only the deadline ends
/// a real submission.
const MAX_EPISODES_IN_SUBMISSION: usize = 1024;

pub(crate) struct StrategyPlan {
    pub(crate) strategy: Strategy,
    /// The most episodes that a task gets.
    pub(crate) most: usize,
    /// A task is decided once this many programs fit its examples and agree on its answer.
    pub(crate) agreement: usize,
    /// Whether the search teacher tries each task too.
    pub(super) searches: bool,
    /// The numbers of the episodes that a copy of the adapter plays after test-time training. `None`
    /// if the strategy has no such training.
    pub(crate) tuned: Option<Range<usize>>,
    /// Time is scarce, and not tokens, as in `submit`. Idle slots then play episodes that may not be
    /// needed, and every episode that has ended votes. Without this, the result does not depend on
    /// which episode ends first.
    pub(super) is_against_the_clock: bool,
    /// Whether some episodes play augmented copies of the task.
    augments: bool,
    /// Whether the temperature is 0.
    is_greedy: bool,
}

/// How an episode is shown its task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum View {
    /// Unchanged, and with the seed that `eval` gives the sample of this number.
    Original(usize),
    /// As the augmented copy of this number.
    Copy(usize),
}

impl StrategyPlan {
    pub(crate) fn for_eval(config: &Config, strategy: Strategy) -> Result<Self> {
        Self::new(config, strategy, false)
    }

    pub(crate) fn for_submit(config: &Config) -> Result<Self> {
        Self::new(config, config.submit.strategy, true)
    }

    fn new(config: &Config, strategy: Strategy, is_against_the_clock: bool) -> Result<Self> {
        let Config { eval, submit, .. } = config;
        let is_greedy = eval.temperature == 0.0;
        let is_fixed = strategy == Strategy::Fixed;

        let most = if is_fixed {
            eval.samples
        } else if is_greedy && !submit.augment {
            // All episodes would be the same, and their agreement would mean nothing.
            1
        } else if is_against_the_clock {
            submit.max_episodes.unwrap_or(MAX_EPISODES_IN_SUBMISSION)
        } else {
            submit.max_episodes.unwrap_or(eval.samples)
        };
        let tuned =
            if strategy == Strategy::Ttt { Some(tuned_numbers(config, most)?) } else { None };

        Ok(Self {
            strategy,
            most,
            agreement: submit.agreement,
            searches: submit.search,
            tuned,
            is_against_the_clock,
            augments: submit.augment && !is_fixed,
            is_greedy,
        })
    }

    /// Whether a task gets no more episodes once it is decided.
    pub(super) fn stops_early(&self) -> bool {
        self.strategy != Strategy::Fixed
    }

    /// The view of the episode with this number. With augmentation, the original and new copies take
    /// turns. Greedy sampling plays the original only once, since a second episode would be the same.
    pub(super) fn view(&self, number: usize) -> View {
        if number == 0 || !self.augments {
            View::Original(number)
        } else if self.is_greedy {
            View::Copy(number)
        } else if number % 2 == 1 {
            View::Copy(number.div_ceil(2))
        } else {
            View::Original(number / 2)
        }
    }
}

/// The numbers of the episodes that the tuned adapter plays. Fails if there would be none.
fn tuned_numbers(config: &Config, max_episodes: usize) -> Result<Range<usize>> {
    let ttt = config.submit.ttt;
    let numbers = ttt.after..max_episodes.min(ttt.after + ttt.episodes);
    if numbers.is_empty() {
        let message = format!(
            "a task has at most {max_episodes} episodes, so none would follow test-time training"
        );
        return Err(bad_input(message, "raise `submit.max_episodes`, or lower `submit.ttt.after`"));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::View::{Copy, Original};
    use super::{Config, Strategy, StrategyPlan, View};

    fn views(temperature: f64, augment: bool) -> Vec<View> {
        let mut config = Config::default();
        config.eval.temperature = temperature;
        config.eval.samples = 4;
        config.submit.augment = augment;

        let plan = StrategyPlan::for_eval(&config, Strategy::Adaptive).unwrap();
        (0..plan.most).map(|number| plan.view(number)).collect()
    }

    #[test]
    fn no_two_episodes_of_a_task_are_sure_to_be_the_same() {
        assert_eq!(views(0.6, true), [Original(0), Copy(1), Original(1), Copy(2)]);
        assert_eq!(views(0.6, false), [0, 1, 2, 3].map(Original));
        assert_eq!(views(0.0, true), [Original(0), Copy(1), Copy(2), Copy(3)]);
        assert_eq!(views(0.0, false), [Original(0)]);
    }
}
