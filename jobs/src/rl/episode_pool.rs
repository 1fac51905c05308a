//! Keeps the sampler's slots filled with episodes, and gathers them into groups.

use arc_rollout::retry::with_retries;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use arc_rollout::{FailureShare, Policy, Trajectory, score_group};
use parking_lot::{Condvar, Mutex};

use super::group_queue::{GroupId, GroupQueue, Limits};
use super::group_sampler::{Draw, GroupSampler};
use super::groups::Group;
use crate::setup::Workers;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct EpisodePool<'a> {
    sampler: GroupSampler<'a>,
    workers: Workers<'a>,
    state: Mutex<State<'a>>,
    changed: Condvar,
    /// A user's shaping function is called by one thread at a time.
    rewarding: Mutex<()>,
}

/// A group, and the number of one of its episodes.
pub(super) type Job<'a> = (Arc<Draw<'a>>, usize);

pub(super) struct State<'a> {
    pub(super) queue: GroupQueue<Group>,
    pub(super) held_out: Vec<Group>,
    /// The tasks that the present step draws, in turn.
    order: Vec<usize>,
    waiting: VecDeque<Job<'a>>,
    /// The episodes so far of each unfinished group. `None` is one that failed through a fault of ours.
    played: HashMap<GroupId, Vec<(usize, Option<Trajectory>)>>,
    failures: FailureShare,
    error: Option<Error>,
    is_closed: bool,
}

impl<'a> EpisodePool<'a> {
    pub(super) fn new(sampler: GroupSampler<'a>, workers: Workers<'a>, limits: Limits) -> Self {
        let (held_out, order, waiting, played, error, is_closed) = Default::default();
        let failures = FailureShare::new(limits.mixed * sampler.settings.group_size);
        let queue = GroupQueue::new(limits);
        let state = State { queue, held_out, order, waiting, played, failures, error, is_closed };
        let (changed, rewarding) = Default::default();
        Self { sampler, workers, state: Mutex::new(state), changed, rewarding }
    }

    pub(super) fn begin(&self, step: u64, order: Vec<usize>) {
        let mut state = self.state.lock();
        state.order = order;
        state.queue.begin(step);
        self.changed.notify_all();
    }

    /// Plays these before any new group starts.
    pub(super) fn add(&self, draws: impl Iterator<Item = Draw<'a>>) {
        self.state.lock().waiting.extend(draws.flat_map(jobs_of));
        self.changed.notify_all();
    }

    /// Until `ready` gives something, or the job fails.
    pub(super) fn wait<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> Result<T> {
        let mut state = self.state.lock();
        loop {
            state.error.take().map_or(Ok(()), Err)?;
            self.workers.cancellation.check()?;
            if let Some(result) = ready(&mut state) {
                return Ok(result);
            }
            self.changed.wait_for(&mut state, POLL_INTERVAL);
        }
    }

    /// Plays episodes on this thread until the pool is closed.
    pub(super) fn work(&self, policy: &dyn Policy) {
        let _alarm = FailOnPanic(self);
        while let Some(job) = self.next_job() {
            let spec = job.0.spec(job.1);
            let played = with_retries(|| self.sampler.episodes.play_unscored(policy, spec, 0));
            // An episode that awaits its reward is counted once that has come or failed.
            let checked = match played {
                Ok(episode) if episode.outcome.unscored.is_some() => Ok(Ok(episode)),
                played => self.state.lock().failures.check(played),
            };
            let finish = |played| self.finish(&job, self.workers.report_failure(spec, played));
            if let Err(error) = checked.and_then(finish) {
                self.close(Some(error));
            }
        }
    }

    /// All that may start now, for a caller that plays them itself.
    pub(super) fn drain(&self) -> Vec<Job<'a>> {
        let mut state = self.state.lock();
        std::iter::from_fn(|| self.start(&mut state)).collect()
    }

    pub(super) fn finish(&self, (draw, index): &Job, episode: Option<Trajectory>) -> Result<()> {
        let mut state = self.state.lock();
        let played = state.played.entry(draw.id).or_default();
        played.push((*index, episode));
        if played.len() < draw.size {
            return Ok(());
        }
        let mut played = state.played.remove(&draw.id).unwrap_or_default();
        drop(state);
        played.sort_by_key(|(index, _)| *index);
        let episodes = self.score(draw, played.into_iter().filter_map(|(_, it)| it).collect())?;
        let turn = self.rewarding.lock();
        let group = self.sampler.reward(draw, episodes)?;
        drop(turn);
        let (mut state, is_mixed) = (self.state.lock(), group.is_mixed());
        match draw.is_held_out() {
            true => state.held_out.push(group),
            false => state.queue.finish(draw.id, group, is_mixed),
        }
        self.changed.notify_all();
        Ok(())
    }

    /// Adds the rewards that need the whole group, and leaves out the episodes that get none.
    fn score(&self, draw: &Draw, episodes: Vec<Trajectory>) -> Result<Vec<Trajectory>> {
        let spec = draw.spec(0);
        let mut scored = Vec::new();
        let awaited: Vec<bool> = episodes.iter().map(|it| it.outcome.unscored.is_some()).collect();
        let results = score_group(spec.task, episodes, self.sampler.episodes.format);
        for (mut result, was_awaited) in results.into_iter().zip(awaited) {
            if was_awaited || result.is_err() {
                result = self.state.lock().failures.check(result)?;
            }
            scored.extend(self.workers.report_failure(spec, result));
        }
        Ok(scored)
    }

    /// No more episodes start. The first error is the one that is reported.
    pub(super) fn close(&self, error: Option<Error>) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.is_closed, true) {
            state.error = error;
        }
        self.changed.notify_all();
    }

    fn next_job(&self) -> Option<Job<'a>> {
        let mut state = self.state.lock();
        while !state.is_closed {
            match self.start(&mut state) {
                None => self.changed.wait(&mut state),
                job => return job,
            }
        }
        None
    }

    /// A group is admitted only when there is a slot for it, so that it does not age in a queue.
    fn start(&self, state: &mut State<'a>) -> Option<Job<'a>> {
        if state.waiting.is_empty() {
            let id = state.queue.admit()?;
            let task = state.order[id.1 as usize % state.order.len()];
            state.waiting.extend(jobs_of(self.sampler.draw(task, id)));
        }
        state.waiting.pop_front()
    }
}

fn jobs_of(draw: Draw<'_>) -> impl Iterator<Item = Job<'_>> {
    let draw = Arc::new(draw);
    (0..draw.size).map(move |index| (Arc::clone(&draw), index))
}

/// The trainer would otherwise wait for ever for the episode.
struct FailOnPanic<'a, 'pool>(&'a EpisodePool<'pool>);

impl Drop for FailOnPanic<'_, '_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.close(Some(anyhow!("an episode's thread has failed")));
        }
    }
}
