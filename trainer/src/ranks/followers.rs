//! The leader's connection to all other ranks.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use arc_model::Adapter;
use parking_lot::Mutex;

use crate::ranks::collective::Collective;
use crate::ranks::commands::{Command, FollowerMessage, Response};

/// After SIGTERM, a rank that has been silent for this long counts as dead.
const TIMEOUT_AFTER_SIGTERM: Duration = Duration::from_secs(5);

/// The other ranks, as the leader sees them. Dropping this value shuts them down.
///
/// The default value has no followers, and serves a process that runs alone.
#[derive(Default)]
pub struct Followers {
    collective: Option<Box<dyn Collective>>,
    /// A lock for each rank, because only one thread at a time may send to a rank.
    send_locks: Vec<Mutex<()>>,
    /// Set during an exchange. After a failure the flag stays set, because the followers may no
    /// longer be listening for commands.
    in_exchange: AtomicBool,
    /// Receives the number of the first signal that any follower reports.
    signal: Arc<AtomicUsize>,
    /// Whether the leader has received SIGTERM.
    sigterm: Arc<AtomicBool>,
    /// The number of times that the followers have been told to start a sampling engine. They keep
    /// only the last engine.
    pub(crate) engines_started: AtomicUsize,
}

impl Followers {
    /// Call this on rank 0 only.
    pub fn new(collective: Box<dyn Collective>) -> Self {
        Self {
            send_locks: (0..collective.size()).map(|_| Mutex::new(())).collect(),
            collective: Some(collective),
            in_exchange: AtomicBool::new(false),
            signal: Arc::default(),
            sigterm: Arc::default(),
            engines_started: AtomicUsize::new(0),
        }
    }

    /// The number of ranks, including the leader.
    pub fn ranks(&self) -> usize {
        self.send_locks.len().max(1)
    }

    /// Stores the number of any signal that a follower reports in `cell`, as long as `cell` is
    /// still 0. Followers pass their signals on because only the leader can act on a signal.
    pub fn forward_signals_to(&mut self, cell: Arc<AtomicUsize>) {
        self.signal = cell;
    }

    /// The flag that the leader's signal handler must set on SIGTERM.
    pub fn sigterm_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.sigterm)
    }

    /// Loads the model on every follower while `load` runs on the leader. `sharded` tells the
    /// followers whether the weights are sharded across the ranks.
    pub fn load<T>(&self, sharded: bool, load: impl FnOnce() -> Result<T>) -> Result<T> {
        self.exchange(|| {
            self.send_to_all(&Command::Load { sharded })?;
            let loaded = load()?;
            for rank in self.follower_ranks() {
                self.receive_from(rank)?;
            }
            Ok(loaded)
        })
    }

    /// Every rank but the leader's.
    pub(crate) fn follower_ranks(&self) -> Range<usize> {
        1..self.ranks()
    }

    /// Fails if the leader has received SIGTERM and a follower has fallen silent.
    ///
    /// When a rank dies, torchrun and Slurm send the other ranks SIGTERM, and kill them 30 seconds
    /// later. The leader needs that time to save, and must not spend it on an update that cannot be
    /// finished.
    pub(crate) fn check_after_sigterm(&self) -> Result<()> {
        if self.sigterm.load(Ordering::Relaxed)
            && let Some(collective) = self.collective()
        {
            collective.check_heard_within(TIMEOUT_AFTER_SIGTERM)?;
        }
        Ok(())
    }

    /// Runs a sequence of commands and responses. If the sequence fails, the followers are in an
    /// unknown state, so every later exchange fails too.
    pub(crate) fn exchange<T>(&self, sequence: impl FnOnce() -> Result<T>) -> Result<T> {
        let previous_failed = self.in_exchange.swap(true, Ordering::Relaxed);
        if previous_failed && self.ranks() > 1 {
            bail!("the ranks are out of step after an earlier failure");
        }
        let result = sequence()?;
        self.in_exchange.store(false, Ordering::Relaxed);
        Ok(result)
    }

    /// `None` for a process that runs alone.
    pub(crate) fn collective(&self) -> Option<&dyn Collective> {
        self.collective.as_deref()
    }

    pub(crate) fn send_to(&self, rank: usize, command: &Command) -> Result<()> {
        let _guard = self.send_locks[rank].lock();
        self.collective().expect("a follower has a collective").send_to(rank, command)
    }

    pub(crate) fn send_to_all(&self, command: &Command) -> Result<()> {
        for rank in self.follower_ranks() {
            self.send_to(rank, command)?;
        }
        Ok(())
    }

    /// Waits for a follower's next response, and records any signal that comes with the response.
    pub(crate) fn receive_from(&self, rank: usize) -> Result<Response> {
        let collective = self.collective().expect("a follower has a collective");
        let FollowerMessage { response, signal } = collective.receive_from(rank)?;
        let _ = self.signal.compare_exchange(0, signal, Ordering::Relaxed, Ordering::Relaxed);
        Ok(response)
    }

    /// Makes every follower use `adapter`, or the base model if there is no adapter.
    pub(crate) fn broadcast_adapter(&self, adapter: Option<&Adapter>) -> Result<()> {
        self.send_to_all(&Command::SetAdapter(adapter.map(Adapter::settings)))?;
        if let Some(collective) = self.collective()
            && let Some(adapter) = adapter
        {
            collective.broadcast_tensor(adapter.values())?;
        }
        Ok(())
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        // After a failed exchange, a follower may never take the command.
        if *self.in_exchange.get_mut() {
            return;
        }
        for rank in self.follower_ranks() {
            let _ = self.send_to(rank, &Command::Shutdown);
        }
    }
}
