//! Items of earlier releases.

use anyhow::{Result, ensure};
use arc_model::{Adapter, Decoder, Sampling};
use arc_trainer::TrainerSettings;

use crate::collective::Collective;
use crate::follow::follow_leader;
use crate::samplers::{EngineGroup, Samplers};
use crate::worker_group::WorkerGroup;
#[deprecated(note = "renamed to `WorkerGroup`")]
pub use crate::worker_group::WorkerGroup as Team;

#[deprecated(note = "use `follow_leader`, which can load a shard of the model")]
pub fn follow(
    collective: &dyn Collective,
    settings: TrainerSettings,
    load: impl FnOnce() -> Result<Decoder>,
    signal: impl Fn() -> usize + Sync,
) -> Result<()> {
    let whole = |sharded: bool| {
        ensure!(!sharded, "this rank cannot load a shard of the model");
        load()
    };
    follow_leader(collective, settings, whole, signal)
}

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
