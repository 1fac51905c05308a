//! Estimates the time of one RL step in closed form. `simulation` finds the same by playing it out.

use arc_model::PREFILL_TOKENS;

use super::episodes::{GroupLengths, mean_of};
use super::rl_setup::{RlSetup, TURN_TOKENS};
use super::sampling_time::{GroupWork, SamplingTime, longest_of};

/// An update lasts this much longer than an equal share of its work would, on several ranks.
const UPDATE_IMBALANCE: f64 = 1.05;
/// The update's time is a mean over this many groups, as each of their episodes needs a memory plan.
const MAX_GROUPS_TRAINED: usize = 128;

pub(super) struct RlStepTime {
    pub(super) seconds: f64,
    pub(super) episodes: f64,
    /// With the contexts that are read again after an update.
    pub(super) sampling_seconds: f64,
    pub(super) update_seconds: f64,
    /// The share of all GPUs' time in which they have no work.
    pub(super) idle_share: f64,
    /// The mean number of episodes that run at once, on all samplers together.
    pub(super) episodes_at_once: f64,
}

impl RlSetup<'_> {
    pub(super) fn step_time(&self) -> RlStepTime {
        let rl = &self.config.rl;
        let groups = self.episodes.sample(rl.group_size);
        let work = GroupWork::of(&groups, &self.sampling);

        // Dynamic sampling draws further groups until enough are mixed, up to `rl.refills` times.
        let share = self.trained_share();
        let trained_groups = rl.groups as f64 * (share * (rl.refills + 1) as f64).min(1.0);
        let played_groups = trained_groups / share;

        let measured = &groups[..groups.len().min(MAX_GROUPS_TRAINED)];
        let group_seconds =
            mean_of(measured, |group| self.training.group_seconds(group.prompt, &group.written));
        let training_seconds = trained_groups * group_seconds;
        let imbalance = if self.trainers > 1 { UPDATE_IMBALANCE } else { 1.0 };
        let update_seconds = imbalance * training_seconds / self.trainers as f64;

        let when_full = work.steps_when_full(played_groups, self.samplers, &self.sampling);
        let steps = smooth_max(when_full, self.steps_for_longest(&groups, work, played_groups));
        let SamplingTime { seconds, idle_share } =
            work.time(played_groups, self.samplers, steps, &self.sampling);
        let sampling_seconds = seconds + self.rereading_seconds(work, played_groups, steps);

        // Servers that may be stale go on sampling during the update.
        let step_seconds = if self.has_servers && self.config.staleness() > 0 {
            sampling_seconds.max(update_seconds)
        } else {
            sampling_seconds + update_seconds
        };
        let sampling_gpus = (self.samplers * self.gpus_each()) as f64;
        let busy_seconds = training_seconds + sampling_gpus * sampling_seconds * (1.0 - idle_share);

        RlStepTime {
            seconds: step_seconds,
            episodes: played_groups * rl.group_size as f64,
            sampling_seconds,
            update_seconds,
            idle_share: (1.0 - busy_seconds / (self.all_gpus as f64 * step_seconds)).max(0.0),
            episodes_at_once: played_groups * work.written_tokens / steps,
        }
    }

    /// The fewest steps of a sampler in which an RL step's slowest episodes can finish.
    fn steps_for_longest(
        &self,
        groups: &[GroupLengths],
        work: GroupWork,
        played_groups: f64,
    ) -> f64 {
        let rl = &self.config.rl;
        let longest = longest_of(groups, played_groups);
        let staleness = self.config.staleness() as f64;
        if staleness > 0.0 {
            // A group also has what is left of the step that it starts in. Of a step's several
            // groups, the one that starts late is what holds a later step up.
            return longest / (staleness + 0.25);
        }

        // A replacement starts only when a group has finished with equal rewards. A step waits for
        // the longest of its chains of replacements.
        let all_are_mixed_by = |round: usize| {
            (1.0 - (1.0 - self.trained_share()).powi(round as i32)).powi(rl.groups as i32)
        };
        let most_rounds = if rl.refills == 0 { 1 } else { rl.groups * rl.refills + 1 };
        let rounds: f64 = (0..most_rounds.min(64)).map(|round| 1.0 - all_are_mixed_by(round)).sum();
        longest + (rounds - 1.0) * work.steps
    }

    /// The time in which a sampler reads its episodes' contexts again with a new adapter.
    fn rereading_seconds(&self, work: GroupWork, played_groups: f64, steps: f64) -> f64 {
        if self.config.staleness() == 0 {
            return 0.0;
        }
        let held_tokens = work.held_tokens * played_groups / (self.samplers as f64 * steps);
        let context_tokens = (work.held_tokens / work.written_tokens) as usize;
        let costs = &self.sampling;
        let seconds_per_token = costs.arithmetic_seconds(context_tokens, 1, 0)
            + costs.weights_seconds(PREFILL_TOKENS) / PREFILL_TOKENS as f64;

        // A server changes to the new adapter only at an episode's next turn, if it has one.
        let turns = self.episodes.mean_written() as f64 / TURN_TOKENS as f64;
        let share = if self.has_servers { 1.0 - 1.0 / turns.max(1.0) } else { 1.0 };
        share * held_tokens * seconds_per_token
    }
}

/// Near the larger of two limits, and somewhat above it where both bind. Chance then makes now one and
/// now the other the tighter.
fn smooth_max(first: f64, second: f64) -> f64 {
    (first.powi(4) + second.powi(4)).powf(0.25)
}
