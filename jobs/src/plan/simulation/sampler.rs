//! One simulated sampler: the real scheduler and page pool, the episodes in their slots, and a clock.

use arc_model::{Completion, DryRun, Request, StepWork};
use arc_rollout::{Capacity, Seat};

use crate::plan::costs::SamplingCosts;
use crate::plan::rl_setup::TURN_TOKENS;
use crate::rl::group_queue::GroupId;

pub(super) struct SimulatedSampler<'a> {
    costs: &'a SamplingCosts<'a>,
    /// The number of real tokens that each simulated token stands for.
    stride: usize,
    run: DryRun,
    /// By slot.
    episodes: Vec<Option<SimulatedEpisode>>,
    /// The time at which the sampler has done all its steps so far, in seconds.
    pub(super) clock: f64,
    /// The version of the adapter that a new turn is sampled with.
    pub(super) version: u32,
    pub(super) totals: Totals,
}

/// An episode's lengths are in simulated tokens.
pub(super) struct SimulatedEpisode {
    pub(super) group: GroupId,
    pub(super) seat: Seat,
    pub(super) context: Vec<u32>,
    pub(super) unwritten: usize,
}

/// What a sampler has done so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) busy_seconds: f64,
    /// The sum over the steps of their seconds times the share of the KV cache that they read.
    pub(super) full_seconds: f64,
    /// The sum over the steps of their seconds times the number of episodes that they ran.
    pub(super) episode_seconds: f64,
}

impl<'a> SimulatedSampler<'a> {
    /// `capacity` counts simulated tokens.
    pub(super) fn new(costs: &'a SamplingCosts<'a>, capacity: Capacity, stride: usize) -> Self {
        Self {
            costs,
            stride,
            run: DryRun::new(capacity.slots, capacity.tokens, stride),
            episodes: (0..capacity.slots).map(|_| None).collect(),
            clock: 0.0,
            version: 0,
            totals: Totals::default(),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.run.is_idle()
    }

    /// The real tokens that have been prefilled: prompts, and contexts that were read again.
    pub(super) fn prefilled_tokens(&self) -> usize {
        self.run.stats().prefilled_tokens * self.stride
    }

    pub(super) fn sampled_tokens(&self) -> usize {
        self.run.stats().sampled_tokens * self.stride
    }

    pub(super) fn start(&mut self, episode: SimulatedEpisode, now: f64) {
        self.clock = self.clock.max(now);
        self.request_turn(episode);
    }

    /// Takes one step. Returns the group of each episode that has ended, or `None` if no turn has.
    pub(super) fn step(&mut self) -> Option<Vec<GroupId>> {
        let (work, completions) = self.run.step();
        let seconds = self.seconds_of(&work);
        let cache_share =
            (work.cache_tokens * self.stride) as f64 / self.costs.capacity.tokens as f64;

        self.clock += seconds;
        self.totals.busy_seconds += seconds;
        self.totals.full_seconds += seconds * cache_share;
        self.totals.episode_seconds += seconds * work.spans.len() as f64;

        if completions.is_empty() {
            return None;
        }
        Some(completions.into_iter().filter_map(|turn| self.continue_after(turn)).collect())
    }

    /// Gives up the KV cache until `time`, as the built-in sampler does for an update.
    pub(super) fn sleep_until(&mut self, time: f64) {
        self.clock = time;
        for unfinished_turn in self.run.sleep() {
            self.continue_after(unfinished_turn);
        }
    }

    /// Requests the episode's next turn. If the episode has ended instead, this returns its group.
    fn continue_after(&mut self, turn: Completion) -> Option<GroupId> {
        let mut episode = self.episodes[turn.slot].take()?;
        episode.seat.end_turn(turn.ids.len());
        episode.unwritten -= turn.ids.len();
        episode.context.extend(turn.ids);

        if episode.unwritten == 0 {
            self.run.close(turn.slot);
            return Some(episode.group);
        }
        self.request_turn(episode);
        None
    }

    fn request_turn(&mut self, episode: SimulatedEpisode) {
        let Seat { slot, order, .. } = episode.seat;
        // A server's cache serves only the adapter that filled it. Another first token has the same
        // effect here.
        let mut ids = episode.context.clone();
        ids[0] ^= self.version.reverse_bits();
        let max_tokens = (episode.unwritten - 1) % (TURN_TOKENS / self.stride) + 1;

        episode.seat.begin_turn(ids.len());
        self.run.submit(Request { slot, seed: order, ids, max_tokens, priority: order });
        self.episodes[slot] = Some(episode);
    }

    /// The time of the `stride` real steps that one simulated step stands for.
    fn seconds_of(&self, work: &StepWork) -> f64 {
        let Self { costs, stride, .. } = *self;
        let rows = work.spans.iter().map(ExactSizeIterator::len).sum();
        let traffic =
            costs.weights_seconds(rows) + costs.cache_seconds((work.cache_tokens * stride) as f64);

        let mut arithmetic = costs.arithmetic_seconds(0, 0, work.draws * stride);
        for span in &work.spans {
            arithmetic += costs.arithmetic_seconds(span.start * stride, span.len() * stride, 0);
        }
        stride as f64 * traffic + arithmetic
    }
}
