//! What samples the student: the built-in engine, or servers. Jobs see only [`Inference`].

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_model::{Adapter, Decoder, EngineStats};
use arc_rollout::Policy;
use arc_rollout::servers::Version;
use arc_settings::Purpose;

pub type Work<'a> = &'a mut (dyn FnMut(&dyn Policy) -> Result<()> + Send);

pub type Wait<'a> = &'a mut (dyn FnMut() -> Result<()> + Send);

pub trait Inference<'a> {
    /// Reads an adapter into the memory that [`Inference::publish`] wants it in.
    fn read_adapter(&self, folder: &Path) -> Result<Adapter>;

    /// Samples from now on with the adapter as it is now, or with the base.
    fn publish(&mut self, version: u64, adapter: Option<&Adapter>) -> Result<()>;

    /// From the next [`Inference::publish`] on, draws tokens as RL or as evaluation does.
    fn sample_for(&mut self, purpose: Purpose, trainers: &Decoder) -> Result<()>;

    /// Runs `work` with what has been published, as a policy for so many episodes.
    fn serve(&mut self, episodes: usize, work: Work) -> Result<()>;

    /// A policy for so many episodes at once, which outlive an update and go on under the next
    /// version. It replaces any earlier one.
    fn continuous(&mut self, episodes: usize) -> Arc<dyn Policy + Send + 'a>;

    /// Has that policy sample with what has been published, at least until `wait` returns.
    fn resume(&mut self, wait: Wait) -> Result<()>;

    /// The most episodes that one call of [`Inference::serve`] may be for.
    fn wave(&self) -> usize {
        usize::MAX
    }

    /// Gives the trainer's devices their memory back, until the next [`Inference::publish`].
    fn sleep(&mut self) -> Result<()> {
        Ok(())
    }

    /// What has been published, if it can sample on any thread while the trainer works.
    fn in_background(&self) -> Option<Arc<Version<'a>>> {
        None
    }

    fn stats(&self) -> Option<EngineStats> {
        None
    }
}
