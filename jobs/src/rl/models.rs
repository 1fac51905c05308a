//! The two copies of the model that RL works with: the trainer's, and whatever samples.

use anyhow::Result;
use arc_model::{Decoder, LoraSettings};
use arc_settings::Purpose;
use arc_trainer::ranks::RankModels;

use crate::inference::{Inference, Starting, start_inference};
use crate::job::Job;
use crate::loading::load_models;

/// Launches the servers if there are any, and loads the trainer's models while they start.
pub(super) fn start_models(job: &Job, lora: LoraSettings) -> Result<(RankModels, Starting<'_>)> {
    let starting = start_inference(job, Purpose::Rl, lora)?;
    let also_samples = !job.config.samples_on_servers(Purpose::Rl);
    Ok((load_models(job, also_samples)?, starting))
}

/// Waits for the servers, or starts the built-in sampler on the trainer's model.
pub(super) fn await_sampler<'a>(
    job: &'a Job,
    starting: Starting<'a>,
    decoder: &Decoder,
) -> Result<Box<dyn Inference<'a> + 'a>> {
    starting.finish(Some(decoder), job.config.run.dir.join("rl/serving"))
}
