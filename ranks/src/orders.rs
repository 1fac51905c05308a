//! What the leader and the other ranks say to each other.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Result, anyhow, bail};
use arc_model::{Adapter, Completion, LoraSettings, Request, Sampling};
use arc_trainer::{Objective, Sample, Totals};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::collective::Collective;

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Load the model, and report `Ready`.
    Load,
    /// Work with the base, or with an adapter whose values are broadcast next.
    Adopt(Option<LoraSettings>),
    /// Report `Totals`, and keep the gradient.
    Accumulate {
        samples: Vec<Sample>,
        objective: Objective,
        divisor: f64,
    },
    /// Enter the sum of the gradients.
    Reduce,
    /// Report `Logprobs`.
    Score(Vec<Sample>),
    /// Take the next two orders until `Rest`, and then report `Ready`.
    Serve(Sampling),
    /// Report `Completed`, whenever that is.
    Complete(Request),
    Close(usize),
    Rest,
    End,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Ready,
    Totals(Totals),
    Logprobs(Vec<Vec<f32>>),
    Completed(Completion),
}

/// A report, and the signal that its rank has had, or 0.
pub(crate) type Signed = (Report, usize);

impl dyn Collective + '_ {
    pub(crate) fn tell(&self, rank: usize, message: &impl Serialize) -> Result<()> {
        self.send(rank, &postcard::to_stdvec(message)?).map_err(|cause| lost(rank, &cause))
    }

    pub(crate) fn hear<T: DeserializeOwned>(&self, rank: usize) -> Result<T> {
        Ok(postcard::from_bytes(&self.receive(rank).map_err(|cause| lost(rank, &cause))?)?)
    }
}

fn lost(rank: usize, cause: &anyhow::Error) -> anyhow::Error {
    anyhow!(
        "rank {rank} has died or cannot be reached: {cause}\nhint: its own log has the cause, \
         unless it was killed, as for want of memory; run the command again to resume"
    )
}

/// The other ranks, as the leader sees them. Dropping this sends them home.
#[derive(Default)]
pub struct Followers {
    collective: Option<Box<dyn Collective>>,
    sending: Vec<Mutex<()>>,
    /// Set during an exchange. After a failure it stays set, as no one may be listening.
    is_busy: AtomicBool,
    signal: AtomicUsize,
}

impl Followers {
    /// For rank 0. The default has no followers.
    pub fn new(collective: Box<dyn Collective>) -> Self {
        let sending = (0..collective.size()).map(|_| Mutex::new(())).collect();
        let (is_busy, signal) = Default::default();
        Self { collective: Some(collective), sending, is_busy, signal }
    }

    /// How many ranks there are, with the leader.
    pub fn ranks(&self) -> usize {
        self.sending.len().max(1)
    }

    /// The signal that any of them has reported, if one has. Only the leader can act on it.
    pub fn signal(&self) -> Option<usize> {
        Some(self.signal.load(Ordering::Relaxed)).filter(|signal| *signal != 0)
    }

    /// Has them load their models while `load` does the leader's.
    pub fn load<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<T> {
        self.exchange(|| {
            self.tell_all(&Order::Load)?;
            let loaded = load()?;
            (1..self.ranks()).try_for_each(|rank| self.hear(rank).map(drop))?;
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

    pub(crate) fn tell(&self, rank: usize, order: &Order) -> Result<()> {
        let _turn = self.sending[rank].lock();
        self.collective().expect("there is such a rank").tell(rank, order)
    }

    pub(crate) fn tell_all(&self, order: &Order) -> Result<()> {
        (1..self.ranks()).try_for_each(|rank| self.tell(rank, order))
    }

    pub(crate) fn hear(&self, rank: usize) -> Result<Report> {
        let (report, signal): Signed =
            self.collective().expect("there is such a rank").hear(rank)?;
        self.signal.fetch_max(signal, Ordering::Relaxed);
        Ok(report)
    }

    pub(crate) fn hand_out(&self, adapter: Option<&Adapter>) -> Result<()> {
        self.tell_all(&Order::Adopt(adapter.map(Adapter::settings)))?;
        let both = self.collective().zip(adapter);
        both.map_or(Ok(()), |(collective, adapter)| collective.share(adapter.values()))
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        if !*self.is_busy.get_mut() {
            (1..self.ranks()).for_each(|rank| drop(self.tell(rank, &Order::End)));
        }
    }
}
