//! The commands that rank 0 sends to the other ranks, and their responses.

use arc_data::files::{failure, hint_of};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use arc_model::{Adapter, Completion, EngineSettings, LoraSettings, Request};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ranks::collective::{Collective, RankFailure};
use crate::{Measured, Sample, StepLoss};

const PATIENCE_AFTER_SIGTERM: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// Load the model, or with the flag a shard of it, and respond with `Ready`.
    Load(bool),
    /// Work with the base, or with an adapter whose values are broadcast next.
    SetAdapter(Option<LoraSettings>),
    /// Respond with `Measured`, and keep the gradient.
    Accumulate {
        samples: Vec<Sample>,
        loss: StepLoss,
    },
    /// Take part in the reduction of the gradients.
    Reduce,
    /// Respond with `Logprobs`.
    Score(Vec<Sample>),
    /// Make the sampler that the next three commands are for.
    StartEngine(EngineSettings),
    /// Give it the adapter of the last `SetAdapter`.
    Publish,
    Sleep,
    /// With so many slots, take the next two commands until `StopServing`, and then respond
    /// with `Served`.
    Serve(usize),
    /// Respond with `Completed` once the turn is sampled.
    Complete(Request),
    Close(usize),
    StopServing,
    Shutdown,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    Ready,
    Measured(Measured),
    Logprobs(Vec<Vec<f32>>),
    Completed(Completion),
    /// With the sampler's warnings.
    Served(Vec<String>),
}

/// A response, and the signal that its rank has had, or 0.
pub(crate) type Tagged = (Response, usize);

impl dyn Collective + '_ {
    pub(crate) fn send_to(&self, rank: usize, message: &impl Serialize) -> Result<()> {
        self.send(rank, &postcard::to_stdvec(message)?).map_err(|cause| lost(rank, cause))
    }

    pub(crate) fn receive_from<T: DeserializeOwned>(&self, rank: usize) -> Result<T> {
        Ok(postcard::from_bytes(&self.receive(rank).map_err(|cause| lost(rank, cause))?)?)
    }
}

fn lost(rank: usize, cause: anyhow::Error) -> anyhow::Error {
    if cause.is::<RankFailure>() || hint_of(&cause).is_some() {
        return cause;
    }
    let hint = "its own log has the cause, unless it was killed, as for want of memory; run the \
        command again to resume";
    failure(format!("rank {rank} has died or cannot be reached: {cause}"), hint)
}

/// The other ranks, as rank 0 sees them. Dropping this shuts them down.
#[derive(Default)]
pub struct Followers {
    collective: Option<Box<dyn Collective>>,
    sending: Vec<Mutex<()>>,
    /// Set during an exchange. After a failure it stays set, as no one may be listening.
    is_busy: AtomicBool,
    /// Gets the number of the first signal that any follower reports.
    signal: Arc<AtomicUsize>,
    sigterm: Arc<AtomicBool>,
}

impl Followers {
    /// For rank 0. The default has no followers.
    pub fn new(collective: Box<dyn Collective>) -> Self {
        let sending = (0..collective.size()).map(|_| Mutex::new(())).collect();
        let (is_busy, signal, sigterm) = Default::default();
        Self { collective: Some(collective), sending, is_busy, signal, sigterm }
    }

    /// How many ranks there are, with the leader.
    pub fn ranks(&self) -> usize {
        self.sending.len().max(1)
    }

    /// From now on a signal that any follower reports is stored in `cell`, unless that is other
    /// than 0. Only the leader can act on a signal.
    pub fn forward_signals_to(&mut self, cell: Arc<AtomicUsize>) {
        self.signal = cell;
    }

    /// For the leader's signal handler to set.
    pub fn sigterm_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.sigterm)
    }

    /// When a rank dies, torchrun and Slurm send the others SIGTERM, and kill them 30 seconds later.
    /// An update that cannot be finished must not use up that time, which the leader needs to save.
    pub(crate) fn check_after_sigterm(&self) -> Result<()> {
        let collective = self.collective().filter(|_| self.sigterm.load(Ordering::Relaxed));
        collective
            .map_or(Ok(()), |collective| collective.check_heard_within(PATIENCE_AFTER_SIGTERM))
    }

    /// Loads the model on every follower while `load` runs on the leader.
    /// `sharded` tells them whether the ranks share the weights.
    pub fn load<T>(&self, sharded: bool, load: impl FnOnce() -> Result<T>) -> Result<T> {
        self.exchange(|| {
            self.send_to_all(&Command::Load(sharded))?;
            let loaded = load()?;
            (1..self.ranks()).try_for_each(|rank| self.receive_from(rank).map(drop))?;
            Ok(loaded)
        })
    }

    pub(crate) fn exchange<T>(&self, exchange: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_busy.swap(true, Ordering::Relaxed) && self.ranks() > 1 {
            bail!("the ranks are out of step after an earlier failure");
        }
        let result = exchange()?;
        self.is_busy.store(false, Ordering::Relaxed);
        Ok(result)
    }

    pub(crate) fn collective(&self) -> Option<&dyn Collective> {
        self.collective.as_deref()
    }

    pub(crate) fn send_to(&self, rank: usize, command: &Command) -> Result<()> {
        let _guard = self.sending[rank].lock();
        self.collective().expect("there is such a rank").send_to(rank, command)
    }

    pub(crate) fn send_to_all(&self, command: &Command) -> Result<()> {
        (1..self.ranks()).try_for_each(|rank| self.send_to(rank, command))
    }

    pub(crate) fn receive_from(&self, rank: usize) -> Result<Response> {
        let (report, signal): Tagged =
            self.collective().expect("there is such a rank").receive_from(rank)?;
        let _ = self.signal.compare_exchange(0, signal, Ordering::Relaxed, Ordering::Relaxed);
        Ok(report)
    }

    pub(crate) fn broadcast_adapter(&self, adapter: Option<&Adapter>) -> Result<()> {
        self.send_to_all(&Command::SetAdapter(adapter.map(Adapter::settings)))?;
        let both = self.collective().zip(adapter);
        both.map_or(Ok(()), |(collective, adapter)| collective.share(adapter.values()))
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        if !*self.is_busy.get_mut() {
            (1..self.ranks()).for_each(|rank| drop(self.send_to(rank, &Command::Shutdown)));
        }
    }
}
