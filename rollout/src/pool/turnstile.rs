//! Lets episodes start one at a time.
//!
//! A sampler makes an episode wait until it has room. If every thread of the pool took an episode
//! from the queue meanwhile, RL's groups would grow stale before they began, and the episodes of a
//! group would not arrive together. So a thread holds the turnstile from before it takes an episode
//! until the policy has started that episode.

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use crate::admission::GroupHint;
use crate::policy::{Agent, EpisodeStart, Policy};

#[derive(Default)]
pub(super) struct Turnstile {
    is_held: Mutex<bool>,
    released: Condvar,
}

/// The right to start the next episode. Dropping it releases the turnstile.
pub(super) struct Pass<'a>(&'a Turnstile);

/// A policy for one episode, which gives up its pass once the episode has started.
pub(super) struct Entering<'a> {
    policy: &'a dyn Policy,
    group: Option<GroupHint>,
    pass: Mutex<Option<Pass<'a>>>,
}

impl Turnstile {
    pub(super) fn wait(&self) -> Pass<'_> {
        let mut is_held = self.is_held.lock();
        self.released.wait_while(&mut is_held, |is_held| *is_held);
        *is_held = true;
        Pass(self)
    }
}

impl<'a> Pass<'a> {
    pub(super) fn enter(self, policy: &'a dyn Policy, group: Option<GroupHint>) -> Entering<'a> {
        Entering { policy, group, pass: Mutex::new(Some(self)) }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        *self.0.is_held.lock() = false;
        self.0.released.notify_one();
    }
}

impl Policy for Entering<'_> {
    fn concurrency(&self) -> usize {
        self.policy.concurrency()
    }

    /// An episode that has failed starts again without the pass, and so apart from its group.
    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        let pass = self.pass.lock().take();
        let group = self.group.filter(|_| pass.is_some());
        self.policy.start(EpisodeStart { group, ..episode })
    }
}
