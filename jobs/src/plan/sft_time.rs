//! Estimates the time of one SFT step. A step lasts as long as its busiest rank needs, and one long
//! trace can be more than a rank's share.

use arc_settings::SftSettings;

use super::costs::TrainingCosts;
use crate::datasets::balanced_steps::{WINDOW_STEPS, balance_steps, deal};
use crate::hardware::largest_pass::SampleSize;

/// The number of steps that the mean is taken over.
const STEPS_EXAMINED: usize = 8 * WINDOW_STEPS;

pub(super) struct SftStepTime {
    pub(super) seconds: f64,
    /// The share of the ranks' time in which they wait for the busiest.
    pub(super) idle_share: f64,
}

/// The steps have `batch_size` of `traces` each, which must be in a random order.
pub(super) fn sft_step_time(
    settings: &SftSettings,
    traces: &[SampleSize],
    batch_size: usize,
    ranks: usize,
    costs: &TrainingCosts,
) -> SftStepTime {
    let seconds_of = |trace: &SampleSize| costs.seconds(0, trace.tokens, trace.targets);
    let sample_count = STEPS_EXAMINED * batch_size;
    let trace_seconds: Vec<f64> = traces.iter().take(sample_count).map(seconds_of).collect();
    let in_turn: Vec<f64> = trace_seconds.into_iter().cycle().take(sample_count).collect();

    let mut total_seconds = 0.0;
    for window in in_turn.chunks(WINDOW_STEPS * batch_size) {
        let steps: Vec<Vec<f64>> = match settings.balanced_ranks() {
            Some(balance_ranks) => balance_steps(window, WINDOW_STEPS, balance_ranks)
                .into_iter()
                .map(|step| step.into_iter().map(|index| window[index]).collect())
                .collect(),
            None => window.chunks(batch_size).map(Vec::from).collect(),
        };
        for step in steps {
            total_seconds += deal(&step, ranks).iter().map(|bin| bin.cost).fold(0.0, f64::max);
        }
    }

    let busy_seconds: f64 = in_turn.iter().sum();
    SftStepTime {
        seconds: total_seconds / STEPS_EXAMINED as f64,
        idle_share: (1.0 - busy_seconds / (total_seconds * ranks as f64)).max(0.0),
    }
}
