//! The episodes that a plan assumes. Their prompts are the tasks' own. What they write is
//! log-normal, and is cut off at the budget. Half of its variance comes from the task, and so is
//! shared within a group.

use std::f64::consts::{SQRT_2, TAU};
use std::fmt;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The standard deviation of the logarithm of an episode's length, unless the user gives another.
/// With a mean of half the budget, a fifth of the episodes then use the whole budget.
pub const DEFAULT_SPREAD: f64 = 1.0;
/// The number of episodes from which means are estimated.
const SAMPLE_EPISODES: usize = 4096;

#[derive(Clone)]
pub(super) struct EpisodeModel {
    /// The lengths of the tasks' prompts, in ascending order.
    prompts: Vec<usize>,
    max_tokens: usize,
    mean_written: usize,
    spread: f64,
    /// The median of what an episode would write without a budget.
    median_written: f64,
}

/// The lengths of one group's episodes.
#[derive(Clone)]
pub(super) struct GroupLengths {
    pub(super) prompt: usize,
    pub(super) written: Vec<usize>,
}

impl EpisodeModel {
    /// An episode writes `mean_written` tokens on average, or by default half of what the budget
    /// leaves after the median prompt. `spread` is the standard deviation of the logarithm.
    pub(super) fn new(
        mut prompts: Vec<usize>,
        max_tokens: usize,
        mean_written: Option<usize>,
        spread: f64,
    ) -> Self {
        prompts.sort_unstable();
        if prompts.is_empty() {
            prompts.push(1);
        }
        let room = max_tokens.saturating_sub(prompts[prompts.len() / 2]);
        let mean_written = mean_written.unwrap_or(room / 2).min(room);
        let mut model = Self { prompts, max_tokens, mean_written, spread, median_written: 1.0 };

        // The budget cuts long episodes off, so the median that gives this mean is found by
        // iteration.
        for _ in 0..20 {
            let groups = model.sample(1);
            let mean = mean_of(&groups, |group| group.written[0] as f64);
            model.median_written *= mean_written as f64 / mean;
        }
        model
    }

    pub(super) fn mean_written(&self) -> usize {
        self.mean_written
    }

    pub(super) fn draw_group(&self, size: usize, random: &mut ChaCha8Rng) -> GroupLengths {
        let prompt = self.prompts[random.random_range(0..self.prompts.len())];
        let room = self.max_tokens.saturating_sub(prompt).max(1);
        let of_task = standard_normal(random);

        let mut draw_episode = || {
            let deviation = self.spread * (of_task + standard_normal(random)) / SQRT_2;
            ((self.median_written * deviation.exp()).round() as usize).clamp(1, room)
        };
        GroupLengths { prompt, written: (0..size).map(|_| draw_episode()).collect() }
    }

    /// Enough groups of this size to take means over. They are the same in every call.
    pub(super) fn sample(&self, group_size: usize) -> Vec<GroupLengths> {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let count = SAMPLE_EPISODES.div_ceil(group_size.min(4));
        (0..count).map(|_| self.draw_group(group_size, &mut random)).collect()
    }
}

impl fmt::Display for EpisodeModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prompt = self.prompts[self.prompts.len() / 2];
        write!(formatter, "each reading {prompt} tokens and writing {}", self.mean_written)
    }
}

impl GroupLengths {
    pub(super) fn longest(&self) -> usize {
        self.written.iter().copied().max().unwrap_or(0)
    }
}

pub(super) fn mean_of<T>(items: &[T], value: impl Fn(&T) -> f64) -> f64 {
    items.iter().map(value).sum::<f64>() / items.len() as f64
}

/// The Box-Muller transform.
fn standard_normal(random: &mut ChaCha8Rng) -> f64 {
    let radius = (-2.0 * (1.0 - random.random::<f64>()).ln()).sqrt();
    radius * (TAU * random.random::<f64>()).cos()
}

#[cfg(test)]
mod tests {
    use super::{EpisodeModel, mean_of};

    #[test]
    fn episodes_keep_their_mean_at_any_spread_and_a_fifth_of_the_default_ones_reach_the_budget() {
        // For a log-normal with σ = 1, the cut-off that is twice the mean lies 0.84 σ above the median.
        for (spread, cut_share) in [(0.0, 0.0), (1.0, 0.2)] {
            let groups = EpisodeModel::new(vec![1000], 21_000, None, spread).sample(1);
            let mean = mean_of(&groups, |group| group.written[0] as f64);
            let share = mean_of(&groups, |group| f64::from(group.written[0] == 20_000));

            assert!((mean - 10_000.0).abs() < 10.0, "{mean}");
            assert!((share - cut_share).abs() < 0.02, "{share}");
        }
    }
}
