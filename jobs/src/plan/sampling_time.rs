//! Estimates the time of sampling in closed form.
//!
//! Each token costs its arithmetic and a read of its context, however episodes are batched. What
//! batching decides is the number of steps, each of which reads the weights. Three things can limit
//! a batch: the KV cache, the slots, and a lack of episodes while long ones finish.

use super::costs::SamplingCosts;
use super::episodes::{GroupLengths, mean_of};

/// The share of a KV cache that is in use while the cache is what limits the batch.
const CACHE_FILL: f64 = 0.93;

/// The means of one group's work.
#[derive(Clone, Copy)]
pub(super) struct GroupWork {
    pub(super) written_tokens: f64,
    /// The steps that the group lasts, which is the length of its longest episode.
    pub(super) steps: f64,
    /// The sum over those steps of the tokens that the group holds in the KV cache.
    pub(super) held_tokens: f64,
    /// The time of all but reading the weights.
    seconds: f64,
}

/// The time in which some samplers play some groups.
#[derive(Clone, Copy)]
pub(super) struct SamplingTime {
    pub(super) seconds: f64,
    /// The share of `seconds` in which a sampler has no episode.
    pub(super) idle_share: f64,
}

impl GroupWork {
    pub(super) fn of(groups: &[GroupLengths], costs: &SamplingCosts) -> Self {
        let held_tokens = mean_of(groups, |group| {
            let own: f64 = group.written.iter().map(|&tokens| (tokens as f64).powi(2) / 2.0).sum();
            own + (group.prompt * group.longest()) as f64
        });
        let arithmetic_seconds = mean_of(groups, |GroupLengths { prompt, written }| {
            let decoding = |&tokens: &usize| costs.arithmetic_seconds(*prompt, tokens, tokens);
            costs.arithmetic_seconds(0, *prompt, 0) + written.iter().map(decoding).sum::<f64>()
        });
        Self {
            written_tokens: mean_of(groups, |group| group.written.iter().sum::<usize>() as f64),
            steps: mean_of(groups, |group| group.longest() as f64),
            held_tokens,
            seconds: arithmetic_seconds + costs.cache_seconds(held_tokens),
        }
    }

    /// The steps that each of `samplers` needs for `groups` groups, if it never lacks episodes.
    pub(super) fn steps_when_full(
        self,
        groups: f64,
        samplers: usize,
        costs: &SamplingCosts,
    ) -> f64 {
        let for_cache = self.held_tokens / (CACHE_FILL * costs.capacity.tokens as f64);
        let for_slots = self.written_tokens / costs.capacity.slots as f64;
        for_cache.max(for_slots) * groups / samplers as f64
    }

    /// The time of `groups` groups, if the busiest of `samplers` takes `steps` steps for them.
    pub(super) fn time(
        self,
        groups: f64,
        samplers: usize,
        steps: f64,
        costs: &SamplingCosts,
    ) -> SamplingTime {
        let groups_each = groups / samplers as f64;
        let rows = (groups_each * self.written_tokens / steps).ceil() as usize;

        // Groups go to the emptiest sampler, so one is idle only while there are too few for all.
        // The others then have more than an equal share of the work. The curve is fitted to simulations,
        // and at least one sampler is always busy.
        let groups_at_once = groups_each * self.steps / steps;
        let idle_share = (-groups_at_once - groups_at_once.powi(2) / 2.0).exp();
        let idle_share = idle_share.min(1.0 - 1.0 / samplers as f64);
        let seconds =
            steps * costs.weights_seconds(rows) + groups_each * self.seconds / (1.0 - idle_share);
        SamplingTime { seconds, idle_share }
    }
}

/// The time to play `count` groups like `groups` to their end, as an evaluation does.
pub(super) fn time_of_batch(
    groups: &[GroupLengths],
    count: usize,
    samplers: usize,
    costs: &SamplingCosts,
) -> SamplingTime {
    let work = GroupWork::of(groups, costs);
    let when_full = work.steps_when_full(count as f64, samplers, costs);
    // The last episodes start when about half of the work is done, or later.
    let longest = longest_of(groups, count as f64);
    let steps = longest.max(when_full + longest / 2.0);
    work.time(count as f64, samplers, steps, costs)
}

/// The usual length of the longest episode of `count` groups like `groups`.
pub(super) fn longest_of(groups: &[GroupLengths], count: f64) -> f64 {
    let mut lengths: Vec<usize> = groups.iter().map(GroupLengths::longest).collect();
    lengths.sort_unstable();
    lengths[(lengths.len() as f64 * count / (count + 1.0)) as usize] as f64
}
