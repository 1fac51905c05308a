//! The interface that the built-in sampler and the servers both implement.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_model::{Adapter, Decoder, EngineStats};
use arc_rollout::servers::Version;
use arc_rollout::{EpisodePool, Policy};
use arc_settings::Purpose;

/// Blocks for as long as a sampler should run. It may be called on another thread.
pub(crate) type Wait<'a> = &'a mut (dyn FnMut() -> Result<()> + Send);

/// A sampler whose adapter can be replaced.
pub(crate) trait Inference<'a> {
    /// Reads an adapter into the memory that [`Inference::publish`] wants it in.
    fn read_adapter(&self, folder: &Path) -> Result<Adapter>;

    /// Samples from now on with a copy of `adapter`, or with the base model. `version` is the number of
    /// steps that the adapter has taken.
    fn publish(&mut self, version: u64, adapter: Option<&Adapter>) -> Result<()>;

    /// Whether the sampler can go on without another [`Inference::publish`].
    fn is_ready(&self) -> bool;

    /// From the next [`Inference::publish`] on, draws tokens as RL does or as evaluation does.
    fn sample_for(&mut self, purpose: Purpose, trainer_model: &Decoder) -> Result<()>;

    /// Plays all the episodes of `pool` with what has been published.
    fn play(&mut self, pool: &EpisodePool) -> Result<()>;

    /// A policy for up to `episodes` at once, which outlive an update and go on under the next
    /// version. It replaces any earlier one.
    fn continuous(&mut self, episodes: usize) -> Arc<dyn Policy + Send + 'a>;

    /// Has the continuous policy sample with what has been published, at least until `wait` returns.
    fn resume(&mut self, wait: Wait) -> Result<()>;

    /// Gives the trainer's devices their memory back, until the next [`Inference::publish`].
    fn sleep(&mut self) -> Result<()> {
        Ok(())
    }

    /// The servers that have loaded an adapter since this was last called. No probe has shown yet that
    /// they sample from that adapter.
    fn take_unprobed(&mut self) -> Vec<Unprobed<'a>> {
        Vec::new()
    }

    /// A second handle to the same servers, which samples as `[eval]` says and has its own adapter.
    /// `None` for the built-in sampler.
    fn share_for_evaluation(&self) -> Option<Box<dyn Inference<'a> + 'a>> {
        None
    }

    /// The counters of the built-in sampler. Servers have none.
    fn stats(&self) -> Option<EngineStats> {
        None
    }
}

/// A published adapter, and some of the servers that have it.
pub(crate) struct Unprobed<'a> {
    /// The number that the adapter was published under.
    pub(crate) number: u64,
    pub(crate) version: Arc<Version<'a>>,
    /// The servers' positions in [`Version::urls`].
    pub(crate) servers: Vec<usize>,
}
