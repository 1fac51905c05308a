//! RL's queue for the episode pool: it hands out the episodes of one group after another, and gathers
//! their results into groups again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use arc_rollout::{EpisodeQueue, EpisodeSpec, RewardGroup, Ticket, Trajectory};
use parking_lot::Mutex;

use super::group_queue::{GroupId, GroupQueue, StepQuota};
use super::group_sampler::{Assignment, Draw, GroupSampler};
use super::groups::Group;

pub(super) struct RlQueue<'a> {
    sampler: GroupSampler<'a>,
    /// Groups are admitted in rounds, so that what is sampled together depends on nothing's timing.
    is_deterministic: bool,
    state: Mutex<State<'a>>,
}

struct State<'a> {
    /// Decides when a training group may start, and which groups a step takes.
    training: GroupQueue<Group>,
    /// The finished groups of the held-out tasks.
    held_out: Vec<Group>,
    /// The tasks that the present step draws, in turn.
    order: Vec<Assignment>,
    /// The episodes of admitted groups that have not started, each with its position in its group.
    waiting: VecDeque<(Arc<Draw<'a>>, usize)>,
    under_way: usize,
    /// The episodes so far of each unfinished group, by position. `None` is one that failed.
    played: HashMap<GroupId, Vec<(usize, Option<Trajectory>)>>,
}

struct RlTicket<'q, 'a> {
    queue: &'q RlQueue<'a>,
    draw: Arc<Draw<'a>>,
    position: usize,
}

impl<'a> RlQueue<'a> {
    pub(super) fn new(sampler: GroupSampler<'a>, quota: StepQuota, is_deterministic: bool) -> Self {
        let state = State {
            training: GroupQueue::new(quota),
            held_out: Vec::new(),
            order: Vec::new(),
            waiting: VecDeque::new(),
            under_way: 0,
            played: HashMap::new(),
        };
        Self { sampler, is_deterministic, state: Mutex::new(state) }
    }

    /// Lets the groups of `step` start. They draw their tasks in this `order`.
    pub(super) fn begin_step(&self, step: u64, order: Vec<Assignment>) {
        let mut state = self.state.lock();
        state.order = order;
        state.training.begin(step);
    }

    /// The present step's groups, once it has enough of them.
    pub(super) fn take_step(&self) -> Option<Vec<Group>> {
        self.state.lock().training.take()
    }

    /// Has a group of each held-out task played, before any new training group starts.
    pub(super) fn begin_validation(&self) {
        let mut state = self.state.lock();
        for draw in self.sampler.held_out_draws() {
            state.enqueue(draw);
        }
    }

    /// The groups of the held-out tasks, once all have finished.
    pub(super) fn take_validation(&self) -> Option<Vec<Group>> {
        let mut state = self.state.lock();
        let is_whole = state.held_out.len() == self.sampler.held_out.len();
        is_whole.then(|| std::mem::take(&mut state.held_out))
    }

    /// Adds a training group to those that wait, if one may start. Returns whether it did.
    fn admit_group(&self, state: &mut State<'a>) -> Result<bool> {
        let Some(id) = state.training.admit() else { return Ok(false) };
        let assignment = state.order[id.number as usize % state.order.len()];
        state.enqueue(self.sampler.draw(assignment, id)?);
        Ok(true)
    }
}

impl<'a> State<'a> {
    fn enqueue(&mut self, draw: Draw<'a>) {
        let draw = Arc::new(draw);
        self.waiting.extend((0..draw.size).map(|position| (Arc::clone(&draw), position)));
    }
}

impl EpisodeQueue for RlQueue<'_> {
    fn next(&self) -> Result<Option<Box<dyn Ticket + '_>>> {
        let mut state = self.state.lock();
        if state.waiting.is_empty() {
            if !self.is_deterministic {
                // A group is admitted only when a slot is free for it, so that it does not age here.
                self.admit_group(&mut state)?;
            } else if state.under_way == 0 {
                while self.admit_group(&mut state)? {}
            }
        }

        let Some((draw, position)) = state.waiting.pop_front() else { return Ok(None) };
        state.under_way += 1;
        Ok(Some(Box::new(RlTicket { queue: self, draw, position })))
    }
}

impl Ticket for RlTicket<'_, '_> {
    fn spec(&self) -> EpisodeSpec<'_> {
        self.draw.spec(self.position)
    }

    fn group(&self) -> Option<RewardGroup> {
        let key = (self.draw.id.step, self.draw.id.number);
        Some(RewardGroup { key, size: self.draw.size, position: self.position })
    }

    fn finish(self: Box<Self>, episode: Option<Trajectory>) -> Result<()> {
        let Self { queue, draw, position } = *self;
        let mut state = queue.state.lock();
        state.under_way -= 1;
        let played = state.played.entry(draw.id).or_default();
        played.push((position, episode));
        if played.len() < draw.size {
            return Ok(());
        }
        let mut played = state.played.remove(&draw.id).unwrap_or_default();
        // The user's shaping function may be slow, so the state is not locked while it runs.
        drop(state);

        played.sort_by_key(|(position, _)| *position);
        let episodes = played.into_iter().filter_map(|(_, episode)| episode).collect();
        let group = queue.sampler.reward(&draw, episodes)?;

        let mut state = queue.state.lock();
        if draw.is_held_out() {
            state.held_out.push(group);
        } else {
            // The queue wants mixed groups only because they teach.
            let teaches = group.teaches();
            state.training.finish(draw.id, group, teaches);
        }
        Ok(())
    }
}
