//! What a strategy plays of a task. Its episodes are numbered, and it takes them in that order.

use std::ops::Range;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_settings::{Config, Strategy};

/// Enough that only the deadline ends a real submission.
const MOST_IN_A_SUBMISSION: usize = 1024;

pub(crate) struct StrategyPlan {
    pub(crate) strategy: Strategy,
    /// A task's episodes, unless it stops before.
    pub(crate) most: usize,
    /// So many programs that fit and agree decide a task.
    pub(crate) agreement: usize,
    pub(super) searches: bool,
    /// The episodes that a copy of the adapter plays after test-time training.
    pub(crate) tuned: Option<Range<usize>>,
    /// Time counts, and not tokens. Idle slots play episodes that may not be needed, and every
    /// episode that has ended votes. Otherwise the result does not depend on which ends first.
    pub(super) is_against_the_clock: bool,
    augments: bool,
    is_greedy: bool,
}

/// How an episode is shown its task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum View {
    /// As it is, with the seed of that sample of `eval`.
    Original(usize),
    /// As the augmented copy of that number.
    Copy(usize),
}

impl StrategyPlan {
    pub(crate) fn for_eval(config: &Config, strategy: Strategy) -> Result<Self> {
        Self::new(config, strategy, false)
    }

    pub(crate) fn for_submit(config: &Config) -> Result<Self> {
        Self::new(config, config.submit.strategy, true)
    }

    fn new(
        Config { eval, submit, .. }: &Config,
        strategy: Strategy,
        is_against_the_clock: bool,
    ) -> Result<Self> {
        let (is_greedy, is_fixed) = (eval.temperature == 0.0, strategy == Strategy::Fixed);
        let usual = if is_against_the_clock { MOST_IN_A_SUBMISSION } else { eval.samples };
        let most = match submit.max_episodes {
            _ if is_fixed => eval.samples,
            // They would all be the same, and their agreement would mean nothing.
            _ if is_greedy && !submit.augment => 1,
            given => given.unwrap_or(usual),
        };
        let after = submit.ttt.after;
        let tuned =
            (strategy == Strategy::Ttt).then(|| after..most.min(after + submit.ttt.episodes));
        if tuned.as_ref().is_some_and(Range::is_empty) {
            let message = format!(
                "a task has at most {most} episodes, so none would follow test-time training"
            );
            return Err(bad_input(
                message,
                "raise `submit.max_episodes`, or lower `submit.ttt.after`",
            ));
        }
        let (agreement, searches, augments) =
            (submit.agreement, submit.search, submit.augment && !is_fixed);
        Ok(Self {
            strategy,
            most,
            agreement,
            searches,
            tuned,
            is_against_the_clock,
            augments,
            is_greedy,
        })
    }

    pub(super) fn stops_early(&self) -> bool {
        self.strategy != Strategy::Fixed
    }

    pub(super) fn view(&self, number: usize) -> View {
        match number {
            _ if number == 0 || !self.augments => View::Original(number),
            _ if self.is_greedy => View::Copy(number),
            _ if number % 2 == 1 => View::Copy(number.div_ceil(2)),
            _ => View::Original(number / 2),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::View::{Copy, Original};
    use super::{Config, Strategy, StrategyPlan};

    #[test]
    fn no_two_episodes_of_a_task_are_sure_to_be_the_same() {
        let views = |temperature, augment| {
            let mut config = Config::default();
            (config.eval.temperature, config.eval.samples) = (temperature, 4);
            config.submit.augment = augment;
            let plan = StrategyPlan::for_eval(&config, Strategy::Adaptive).unwrap();
            Vec::from_iter((0..plan.most).map(|number| plan.view(number)))
        };
        assert_eq!(views(0.6, true), [Original(0), Copy(1), Original(1), Copy(2)]);
        assert_eq!(views(0.6, false), [0, 1, 2, 3].map(Original));
        assert_eq!(views(0.0, true), [Original(0), Copy(1), Copy(2), Copy(3)]);
        assert_eq!(views(0.0, false), [Original(0)]);
    }
}
