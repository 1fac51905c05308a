//! The episode pool: it keeps a policy busy with the episodes that a queue asks for.
//!
//! Each episode runs on a thread of its own, so that the episode loop can be plain blocking code.
//! The pool scores each group once it is whole, leaves out episodes that fail, and ends the job if
//! too many do. It can be driven in three ways:
//!
//! - [`EpisodePool::play_all`] plays until the queue is empty.
//! - [`EpisodePool::next_wave`] and [`EpisodePool::play_wave`] do the same in fixed batches, for a
//!   sampler whose results must not depend on which episode ends first.
//! - [`EpisodePool::start_threads`] plays in the background, while RL's trainer works.

mod groups;
mod list;
mod queue;
mod turnstile;

use std::thread::Scope;

use anyhow::{Error, Result, anyhow};
use parking_lot::{Condvar, Mutex};

use self::groups::{OpenGroups, Unscored};
pub use self::list::EpisodeList;
pub use self::queue::{EpisodeQueue, FailureWeight, RewardGroup, Ticket};
use self::turnstile::Turnstile;
use crate::admission::GroupHint;
use crate::cancellation::POLL_INTERVAL;
use crate::episode_loop::EpisodeLoop;
use crate::escalation::Escalation;
use crate::failures::FailureShare;
use crate::policy::Policy;
use crate::retry::is_final;
use crate::scoring::score_group;
use crate::trajectory::Trajectory;

pub struct EpisodePool<'a> {
    queue: &'a dyn EpisodeQueue,
    episodes: EpisodeLoop<'a>,
    /// Gives the answers that the budget has to demand, in place of the policy.
    escalation: Option<&'a dyn Policy>,
    warn: &'a (dyn Fn(String) + Sync),
    state: Mutex<State<'a>>,
    /// Signalled when an episode has finished, the queue may have new work, or the pool is closed.
    changed: Condvar,
    turnstile: Turnstile,
}

struct State<'a> {
    /// How many episodes have been taken from the queue, and are not done with.
    under_way: usize,
    groups: OpenGroups<'a>,
    failures: FailureShare,
    /// No more episodes start once this is set.
    is_closed: bool,
    /// The failure that closed the pool, until a caller has been given it.
    error: Option<Error>,
}

/// Episodes that start together, each in the slot of its position.
pub type Wave<'a> = Vec<Box<dyn Ticket + 'a>>;

/// What a thread does when the queue has no episode for it, and none is under way.
#[derive(Clone, Copy, PartialEq)]
enum WhenIdle {
    Stop,
    Wait,
}

impl<'a> EpisodePool<'a> {
    pub fn new(
        queue: &'a dyn EpisodeQueue,
        episodes: EpisodeLoop<'a>,
        failures: FailureShare,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Self {
        let state = State {
            under_way: 0,
            groups: OpenGroups::default(),
            failures,
            is_closed: false,
            error: None,
        };
        Self {
            queue,
            episodes,
            escalation: None,
            warn,
            state: Mutex::new(state),
            changed: Condvar::new(),
            turnstile: Turnstile::default(),
        }
    }

    pub fn with_escalation(self, escalation: Option<&'a dyn Policy>) -> Self {
        Self { escalation, ..self }
    }

    /// The most episodes that are ever under way at once, however many a policy could play.
    pub fn max_at_once(&self) -> usize {
        self.episodes.concurrency.min(self.queue.total().unwrap_or(usize::MAX))
    }

    /// Whether the queue knows in advance how many episodes it has.
    pub fn has_known_size(&self) -> bool {
        self.queue.total().is_some()
    }

    /// Plays until the queue is empty and no episode is under way. After a failure that ends the job
    /// nothing more is started, but the episodes that still finish are handed back.
    pub fn play_all(&self, policy: &dyn Policy) -> Result<()> {
        std::thread::scope(|scope| {
            for _ in 0..self.max_at_once().min(policy.concurrency()) {
                scope.spawn(|| self.work(policy, WhenIdle::Stop));
            }
        });
        self.take_error()
    }

    /// Up to `slots` episodes, for [`EpisodePool::play_wave`]. It is empty once the queue is.
    pub fn next_wave(&self, slots: usize) -> Result<Wave<'a>> {
        let mut wave = Vec::new();
        while wave.len() < slots.min(self.episodes.concurrency)
            && let Some(ticket) = self.queue.next()?
        {
            wave.push(ticket);
        }
        Ok(wave)
    }

    pub fn play_wave(&self, wave: Wave<'a>, policy: &dyn Policy) -> Result<()> {
        let mut state = self.state.lock();
        state.under_way += wave.len();
        state.failures.begin_batch(wave.len());
        drop(state);

        std::thread::scope(|scope| {
            for (slot, ticket) in wave.into_iter().enumerate() {
                scope.spawn(move || self.play(ticket, policy, slot));
            }
        });
        self.take_error()
    }

    /// Starts threads that play whatever the queue offers, until [`EpisodePool::close`] is called.
    pub fn start_threads<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        policy: &'scope dyn Policy,
    ) {
        for _ in 0..self.max_at_once().min(policy.concurrency()) {
            scope.spawn(move || self.work(policy, WhenIdle::Wait));
        }
    }

    /// Tells the background threads that the queue has new work, and waits until `ready` returns
    /// something or the job fails.
    pub fn wait_for<T>(&self, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        let mut state = self.state.lock();
        self.changed.notify_all();
        loop {
            if let Some(error) = state.error.take() {
                return Err(error);
            }
            self.episodes.cancellation.check()?;
            if let Some(result) = ready() {
                return Ok(result);
            }
            self.changed.wait_for(&mut state, POLL_INTERVAL);
        }
    }

    /// No more episodes start, and later failures are not reported.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }

    fn work(&self, policy: &dyn Policy, when_idle: WhenIdle) {
        let _alarm = FailOnPanic(self);
        loop {
            let pass = self.turnstile.wait();
            let Some(ticket) = self.next_ticket(when_idle) else { return };
            let group = ticket.group().map(|RewardGroup { key, size, .. }| GroupHint {
                key,
                size,
                job_episodes: self.max_at_once(),
            });
            self.play(ticket, &pass.enter(policy, group), 0);
        }
    }

    fn next_ticket(&self, when_idle: WhenIdle) -> Option<Box<dyn Ticket + 'a>> {
        let mut state = self.state.lock();
        while !state.is_closed {
            match self.queue.next() {
                Ok(Some(ticket)) => {
                    state.under_way += 1;
                    return Some(ticket);
                }
                Ok(None) if when_idle == WhenIdle::Stop && state.under_way == 0 => return None,
                Ok(None) => self.changed.wait(&mut state),
                Err(error) => {
                    drop(state);
                    self.fail(error);
                    return None;
                }
            }
        }
        None
    }

    fn play(&self, ticket: Box<dyn Ticket + 'a>, policy: &dyn Policy, slot: usize) {
        let played = match self.escalation {
            Some(second) => ticket.play(self.episodes, &Escalation { first: policy, second }, slot),
            None => ticket.play(self.episodes, policy, slot),
        };
        self.settle(ticket, played);
        self.state.lock().under_way -= 1;
        self.changed.notify_all();
    }

    /// Hands an episode back to the queue, or keeps it until the rest of its group has been played.
    fn settle(&self, ticket: Box<dyn Ticket + 'a>, played: Result<Trajectory>) {
        let group = ticket.group();
        let whole_group = match played {
            Ok(episode) if episode.outcome.unscored.is_some() => {
                self.state.lock().groups.add(group, Some(Unscored { ticket, episode }))
            }
            played => {
                // It is counted first, because the queue may reuse the key of a group that it has whole.
                let whole_group = self.state.lock().groups.add(group, None);
                self.hand_back(ticket, played);
                whole_group
            }
        };

        let (tickets, episodes): (Vec<_>, Vec<_>) =
            whole_group.into_iter().map(|unscored| (unscored.ticket, unscored.episode)).unzip();
        let Some(first) = tickets.first() else { return };
        match score_group(first.spec().task, episodes, self.episodes.format) {
            Ok(scored) => {
                for (ticket, episode) in tickets.into_iter().zip(scored) {
                    self.hand_back(ticket, episode);
                }
            }
            Err(error) => self.fail(error),
        }
    }

    /// An error here closes the pool, but does not cost the other finished episodes of the group.
    fn hand_back(&self, ticket: Box<dyn Ticket + 'a>, played: Result<Trajectory>) {
        if let Err(error) = self.try_hand_back(ticket, played) {
            self.fail(error);
        }
    }

    fn try_hand_back(
        &self,
        ticket: Box<dyn Ticket + 'a>,
        played: Result<Trajectory>,
    ) -> Result<()> {
        let checked = match (&played, ticket.failure_weight()) {
            (Err(_), _) if self.state.lock().is_closed => return Ok(()),
            (Err(_), FailureWeight::Ignored) => return Ok(()),
            (Err(error), FailureWeight::Forgiven) if !is_final(error) => played,
            _ => self.state.lock().failures.check(played)?,
        };
        if let Err(error) = &checked {
            let task_id = ticket.spec().task.id();
            (self.warn)(format!("an episode of {task_id} is left out: {error:#}"));
        }
        ticket.finish(checked.ok())
    }

    /// Closes the pool. Only the first error is reported.
    fn fail(&self, error: Error) {
        let mut state = self.state.lock();
        if !state.is_closed {
            state.is_closed = true;
            state.error = Some(error);
            self.queue.abandon();
        }
        self.changed.notify_all();
    }

    fn take_error(&self) -> Result<()> {
        self.state.lock().error.take().map_or(Ok(()), Err)
    }
}

/// Closes the pool if its thread panics. The other threads would otherwise wait for ever for that
/// thread's episode.
struct FailOnPanic<'p, 'a>(&'p EpisodePool<'a>);

impl Drop for FailOnPanic<'_, '_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail(anyhow!("an episode's thread has failed"));
        }
    }
}
