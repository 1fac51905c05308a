//! Decides when a group may start, and which groups a step takes. It knows nothing of episodes.
//!
//! A step takes the groups that finish first, so a slow one holds up nothing until it is as old as
//! the staleness allows. The step then waits for it: dropping it would select against long episodes.

use std::collections::{BTreeMap, BTreeSet};

/// The step whose adapter was the newest when the group started, and its number within that step.
pub(super) type GroupId = (u64, u64);

#[derive(Clone, Copy)]
pub(super) struct StepQuota {
    /// The mixed groups that a step aims for.
    pub(super) mixed: usize,
    /// It makes do with fewer once it has so many groups of any kind.
    pub(super) played: usize,
    pub(super) staleness: u64,
    pub(super) last_step: u64,
}

pub(super) struct GroupQueue<G> {
    limits: StepQuota,
    next_id: GroupId,
    /// The step that takes groups next.
    step: u64,
    playing: BTreeSet<GroupId>,
    /// With whether each is mixed.
    finished: BTreeMap<GroupId, (G, bool)>,
}

impl<G> GroupQueue<G> {
    /// It admits nothing until a step begins.
    pub(super) fn new(limits: StepQuota) -> Self {
        let (playing, finished) = Default::default();
        Self { limits, next_id: (0, 0), step: u64::MAX, playing, finished }
    }

    /// The adapter that `step` will train has been published.
    pub(super) fn begin(&mut self, step: u64) {
        (self.step, self.next_id) = (step, (step, 0));
    }

    /// A new group, if a step will be able to take it in time.
    pub(super) fn admit(&mut self) -> Option<GroupId> {
        let StepQuota { mixed, played, .. } = self.limits;
        let steps = (self.deadline(self.next_id) + 1).saturating_sub(self.step) as usize;
        let has_room = self.playing.len() + self.mixed() < steps * mixed
            && self.playing.len() + self.finished.len() < steps * played;
        has_room.then(|| {
            let id = self.next_id;
            self.next_id.1 += 1;
            self.playing.insert(id);
            id
        })
    }

    pub(super) fn finish(&mut self, id: GroupId, group: G, is_mixed: bool) {
        self.playing.remove(&id);
        self.finished.insert(id, (group, is_mixed));
    }

    /// The step's groups, oldest first, once it has enough and all that are due.
    pub(super) fn take(&mut self) -> Option<Vec<G>> {
        let StepQuota { mixed, played, .. } = self.limits;
        let is_due = |id: &GroupId| self.deadline(*id) <= self.step;
        let is_full = |mixed_groups, groups| mixed_groups >= mixed || groups >= played;
        if self.playing.iter().any(is_due) || !is_full(self.mixed(), self.finished.len()) {
            return None;
        }
        let (mut ids, mut mixed_groups) = (Vec::new(), 0);
        for (id, (_, is_mixed)) in &self.finished {
            if is_due(id) || !is_full(mixed_groups, ids.len()) {
                ids.push(*id);
                mixed_groups += usize::from(*is_mixed);
            }
        }
        self.step += 1;
        Some(ids.iter().filter_map(|id| Some(self.finished.remove(id)?.0)).collect())
    }

    /// The last step that may take it.
    fn deadline(&self, (since, _): GroupId) -> u64 {
        self.limits.last_step.min(since + self.limits.staleness)
    }

    fn mixed(&self) -> usize {
        self.finished.values().filter(|(_, is_mixed)| *is_mixed).count()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::{GroupId, GroupQueue, StepQuota};

    /// Groups finish in a random order, also between a step and the next. Returns each step's.
    fn play(limits: StepQuota, is_mixed: impl Fn(GroupId) -> bool, seed: u64) -> Vec<Vec<GroupId>> {
        let (mut queue, mut random) = (GroupQueue::new(limits), ChaCha8Rng::seed_from_u64(seed));
        let (mut playing, mut admitted, mut steps) = (Vec::new(), 0, Vec::new());
        let mut finish_one = |queue: &mut GroupQueue<GroupId>| {
            let new: Vec<_> = std::iter::from_fn(|| queue.admit()).collect();
            admitted += new.len();
            playing.extend(new);
            assert!(playing.len() <= limits.mixed * (limits.staleness as usize + 1));
            let any = (!playing.is_empty()).then(|| random.random_range(0..playing.len()));
            any.map(|at| playing.swap_remove(at)).map(|id| queue.finish(id, id, is_mixed(id)))
        };
        for step in 1..=limits.last_step {
            queue.begin(step);
            steps.push(loop {
                match queue.take() {
                    Some(groups) => break groups,
                    None => finish_one(&mut queue).expect("a step that waits has groups in play"),
                }
            });
            finish_one(&mut queue);
        }
        assert_eq!(admitted, steps.concat().len());
        steps
    }

    #[test]
    fn every_group_is_taken_within_the_staleness_by_a_step_that_has_enough() {
        for seed in 0..400 {
            let (mixed, staleness) = (1 + seed as usize % 4, seed / 4 % 5);
            let played = mixed * (1 + seed as usize / 20 % 3);
            let is_mixed = |(step, draw): GroupId| (step * 7 + draw * draw + seed) % 3 > 0;
            let steps = play(StepQuota { mixed, played, staleness, last_step: 12 }, is_mixed, seed);
            for (step, groups) in (1..).zip(steps) {
                assert!(groups.iter().all(|(since, _)| step - since <= staleness));
                let count = groups.iter().filter(|id| is_mixed(**id)).count();
                assert!(count >= mixed || groups.len() >= played);
            }
        }
    }

    #[test]
    fn on_policy_a_step_has_the_first_draws_that_suffice_in_whatever_order_they_finish() {
        let limits = StepQuota { mixed: 3, played: 9, staleness: 0, last_step: 2 };
        let is_mixed = |(step, draw): GroupId| step == 1 && draw % 2 == 1;
        let draws = |step, count| (0..count).map(|draw| (step, draw)).collect::<Vec<_>>();
        for seed in 0..50 {
            assert_eq!(play(limits, is_mixed, seed), [draws(1, 6), draws(2, 9)]);
        }
    }

    #[test]
    fn a_slow_group_holds_up_no_step_before_its_last() {
        let mut queue =
            GroupQueue::new(StepQuota { mixed: 1, played: 1, staleness: 2, last_step: 9 });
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
