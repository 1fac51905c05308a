//! Decides when a group may start, and which groups a step takes. It knows nothing of episodes.
//!
//! This is where dynamic sampling (DAPO; `rl.refills`) happens. Only a *mixed* group, whose rewards
//! differ, gives a gradient. A group that finishes with equal rewards makes room for a new group,
//! until the step has enough mixed groups or has played as many groups as it may. With a teacher,
//! every group gives a gradient, and is handed in here as mixed.
//!
//! A step takes the groups that finish first, so a slow group holds up nothing until it is as old as
//! the staleness allows. The step then waits for it: dropping it would select against long episodes.
//!
//! With staleness, groups start ahead of need. If half of all groups turn out mixed, a step needs
//! twice its quota of them, and waiting to see which ones fail would leave the sampler half empty.

use std::collections::{BTreeMap, BTreeSet};

use arc_settings::Config;

/// The weight of the latest group in the moving average of the share of groups that are mixed.
const MIXED_SHARE_RATE: f64 = 1.0 / 64.0;
/// The groups in play are taken to give this many standard deviations more mixed groups than their
/// mean. A surplus is never dropped, and would make a later step larger than `rl.groups`.
const SURPLUS_MARGIN: f64 = 1.0;

/// Groups sort from the oldest to the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct GroupId {
    /// The step during which the group started.
    pub(crate) step: u64,
    /// The group's number among those that started during that step.
    pub(crate) number: u64,
}

/// How many groups a step needs, and how old they may be.
#[derive(Clone, Copy)]
pub(crate) struct StepQuota {
    /// The number of mixed groups that a step aims for: `rl.groups`.
    pub(crate) mixed: usize,
    /// The limit of dynamic sampling: `rl.groups` × (1 + `rl.refills`). With this many groups of any
    /// kind, a step makes do with fewer mixed groups.
    pub(crate) played: usize,
    /// The most steps that may pass between a group's start and its update.
    pub(crate) staleness: u64,
    pub(crate) last_step: u64,
}

pub(crate) struct GroupQueue<G> {
    quota: StepQuota,
    next_id: GroupId,
    /// The step that takes groups next.
    step: u64,
    playing: BTreeSet<GroupId>,
    finished: BTreeMap<GroupId, Finished<G>>,
    /// The share of the recent groups that were mixed.
    mixed_share: f64,
}

struct Finished<G> {
    group: G,
    is_mixed: bool,
}

impl StepQuota {
    /// No group starts that only a step after `last_step` could take.
    pub(crate) fn of(config: &Config, last_step: u64) -> Self {
        Self {
            mixed: config.rl.groups,
            // Dynamic sampling replaces groups whose rewards are all equal, up to this limit.
            played: config.rl.groups * (config.rl.refills + 1),
            staleness: config.staleness(),
            last_step,
        }
    }

    /// The most groups that are ever in play at once.
    pub(crate) fn most_in_play(self) -> usize {
        if self.staleness == 0 { self.mixed } else { self.played * (self.staleness as usize + 1) }
    }

    fn is_met(self, mixed_groups: usize, all_groups: usize) -> bool {
        mixed_groups >= self.mixed || all_groups >= self.played
    }
}

impl<G> GroupQueue<G> {
    /// The queue admits no group until a step begins.
    pub(crate) fn new(quota: StepQuota) -> Self {
        Self {
            quota,
            next_id: GroupId { step: 0, number: 0 },
            step: u64::MAX,
            playing: BTreeSet::new(),
            finished: BTreeMap::new(),
            mixed_share: 1.0,
        }
    }

    /// Call this once the adapter that `step` will train has been published.
    pub(crate) fn begin(&mut self, step: u64) {
        self.step = step;

        self.next_id = GroupId { step, number: 0 };
    }

    /// Starts a new group, if a step will be able to take it in time.
    pub(crate) fn admit(&mut self) -> Option<GroupId> {
        let id = self.next_id;
        let steps_to_fill = (self.deadline(id) + 1).saturating_sub(self.step) as usize;

        // Dynamic sampling: a group in play may still turn out mixed, but one that has finished with
        // equal rewards counts only towards the limit on all groups.
        let expected_mixed = self.expected_mixed_in_play() + self.mixed_count() as f64;
        let all_groups = self.playing.len() + self.finished.len();
        if expected_mixed >= (steps_to_fill * self.quota.mixed) as f64
            || all_groups >= steps_to_fill * self.quota.played
        {
            return None;
        }

        self.next_id.number += 1;
        self.playing.insert(id);
        Some(id)
    }

    pub(crate) fn finish(&mut self, id: GroupId, group: G, is_mixed: bool) {
        self.playing.remove(&id);
        self.mixed_share += MIXED_SHARE_RATE * (f64::from(is_mixed) - self.mixed_share);
        self.finished.insert(id, Finished { group, is_mixed });
    }

    /// The step's groups, oldest first. `None` until the quota is met, and every group that no later
    /// step could take has finished.
    pub(crate) fn take(&mut self) -> Option<Vec<G>> {
        let is_due = |id: &GroupId| self.deadline(*id) <= self.step;
        let has_enough = self.quota.is_met(self.mixed_count(), self.finished.len());
        if self.playing.iter().any(is_due) || !has_enough {
            return None;
        }

        let mut ids = Vec::new();
        let mut mixed_groups = 0;
        for (id, finished) in &self.finished {
            if is_due(id) || !self.quota.is_met(mixed_groups, ids.len()) {
                ids.push(*id);
                mixed_groups += usize::from(finished.is_mixed);
            }
        }

        self.step += 1;
        let taken = ids.iter().filter_map(|id| self.finished.remove(id));
        Some(taken.map(|finished| finished.group).collect())
    }

    /// The last step that may take the group.
    fn deadline(&self, id: GroupId) -> u64 {
        self.quota.last_step.min(id.step + self.quota.staleness)
    }

    /// How many of the groups in play are counted on to turn out mixed. On policy that is all of
    /// them, so that a step's groups do not depend on the order in which groups finish.
    fn expected_mixed_in_play(&self) -> f64 {
        let playing = self.playing.len() as f64;
        if self.quota.staleness == 0 {
            return playing;
        }
        let mean = playing * self.mixed_share;
        let deviation = (mean * (1.0 - self.mixed_share)).sqrt();
        playing.min(mean + SURPLUS_MARGIN * deviation)
    }

    fn mixed_count(&self) -> usize {
        self.finished.values().filter(|finished| finished.is_mixed).count()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::{GroupId, GroupQueue, StepQuota};

    /// Returns the groups of each step. Groups finish in a random order, also between two steps.
    fn simulate(
        quota: StepQuota,
        is_mixed: impl Fn(GroupId) -> bool,
        seed: u64,
    ) -> Vec<Vec<GroupId>> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut playing = Vec::new();
        let mut admitted = 0;
        // Returns whether any group was in play.
        let mut admit_all_and_finish_one = |queue: &mut GroupQueue<GroupId>| {
            while let Some(id) = queue.admit() {
                admitted += 1;
                playing.push(id);
            }
            // Only with staleness may replacements start before a group has turned out not mixed.
            let for_one_step = if quota.staleness == 0 { quota.mixed } else { quota.played };
            assert!(playing.len() <= for_one_step * (quota.staleness as usize + 1));
            if playing.is_empty() {
                return false;
            }
            let id = playing.swap_remove(random.random_range(0..playing.len()));
            queue.finish(id, id, is_mixed(id));
            true
        };

        let mut queue = GroupQueue::new(quota);
        let mut steps = Vec::new();
        for step in 1..=quota.last_step {
            queue.begin(step);
            let groups = loop {
                if let Some(groups) = queue.take() {
                    break groups;
                }
                assert!(admit_all_and_finish_one(&mut queue), "a step waits for no group");
            };
            steps.push(groups);
            admit_all_and_finish_one(&mut queue);
        }
        assert_eq!(admitted, steps.concat().len());
        steps
    }

    #[test]
    fn every_group_is_taken_within_the_staleness_by_a_step_that_has_enough() {
        for seed in 0..400 {
            let mixed = 1 + seed as usize % 4;
            let staleness = seed / 4 % 5;
            let played = mixed * (1 + seed as usize / 20 % 3);
            let quota = StepQuota { mixed, played, staleness, last_step: 12 };
            let is_mixed =
                |id: GroupId| !(id.step * 7 + id.number * id.number + seed).is_multiple_of(3);

            for (step, groups) in (1..).zip(simulate(quota, is_mixed, seed)) {
                assert!(groups.iter().all(|id| step - id.step <= staleness));
                let mixed_groups = groups.iter().filter(|id| is_mixed(**id)).count();
                assert!(mixed_groups >= mixed || groups.len() >= played);
            }
        }
    }

    #[test]
    fn on_policy_a_step_has_the_first_draws_that_suffice_in_whatever_order_they_finish() {
        let quota = StepQuota { mixed: 3, played: 9, staleness: 0, last_step: 2 };
        let is_mixed = |id: GroupId| id.step == 1 && id.number % 2 == 1;
        let first_draws =
            |step, count| (0..count).map(|number| GroupId { step, number }).collect::<Vec<_>>();

        for seed in 0..50 {
            assert_eq!(simulate(quota, is_mixed, seed), [first_draws(1, 6), first_draws(2, 9)]);
        }
    }

    #[test]
    fn a_slow_group_holds_up_no_step_before_its_last() {
        let quota = StepQuota { mixed: 1, played: 1, staleness: 2, last_step: 9 };
        let mut queue = GroupQueue::new(quota);
        queue.begin(1);
        let slow = queue.admit().unwrap();

        for step in 1..=3 {
            if step > 1 {
                queue.begin(step);
            }
            let quick = queue.admit().unwrap();
            queue.finish(quick, "quick", true);
            assert_eq!(queue.take(), (step < 3).then(|| vec!["quick"]));
        }

        queue.finish(slow, "slow", true);
        assert_eq!(queue.take(), Some(vec!["slow"]));
    }
}
