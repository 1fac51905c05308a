//! Items of earlier releases.

use anyhow::Result;
use arc_model::{Adapter, Sampling};

use crate::samplers::{EngineGroup, Samplers};
use crate::worker_group::WorkerGroup;
#[deprecated(note = "renamed to `WorkerGroup`")]
pub use crate::worker_group::WorkerGroup as Team;

impl WorkerGroup<'_> {
    #[deprecated(note = "use `EngineGroup`, which keeps its cache from one call to the next")]
    pub fn serve<T: Send>(
        &self,
        adapter: Option<&Adapter>,
        sampling: Sampling,
        work: impl FnOnce(&Samplers) -> Result<T> + Send,
    ) -> Result<T> {
        let (decoder, slots) =
            (self.passes.decoder, sampling.slots.div_ceil(self.followers.ranks()));
        let settings = Sampling { slots, ..sampling }.for_engine(decoder);
        let mut engines = EngineGroup::new(decoder, self.followers, settings, &drop)?;
        engines.publish(adapter)?;
        let result = engines.serve(sampling.slots, work);
        let slept = engines.sleep();
        result.and_then(|done| slept.map(|()| done))
    }
}
