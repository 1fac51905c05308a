//! Chooses and starts what samples the student.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{CacheDtype, Decoder, LoraSettings};
use arc_settings::Purpose;

use super::built_in::BuiltIn;
use super::remote::Remote;
use super::sampler::Inference;
use super::servers::Servers;
use crate::hardware::Hardware;
use crate::job::Job;
use crate::loading::load_decoder;

/// An [`Inference`] that is starting. Servers take minutes, in which a trainer can load its model.
pub(crate) struct Starting<'a> {
    job: &'a Job,
    purpose: Purpose,
    /// `None` for the built-in sampler.
    servers: Option<Servers<'a>>,
}

/// Refuses a way of sampling that cannot work, and warns of settings that it would ignore.
pub(crate) fn check_sampling(job: &Job, purpose: Purpose) -> Result<()> {
    let config = &job.config;
    for warning in config.ignored_settings(purpose) {
        job.host.progress.warn(warning);
    }
    if purpose == Purpose::TeacherEval {
        return Ok(());
    }
    if config.samples_on_servers(purpose) {
        return Servers::new(job, purpose).check_quantization();
    }
    if purpose == Purpose::Rl && config.model.shard == Some(true) {
        return Err(bad_input(
            "the built-in sampler needs the whole model on each rank, and `model.shard` is set",
            "set `servers.api`, or leave out `model.shard`",
        ));
    }
    check_cache_dtype(job, purpose)?;
    Hardware::of(job).sampler_memory(purpose, None).map(drop)
}

/// Refuses an FP8 cache for the built-in sampler of the transformers back end, which has none.
pub(crate) fn check_cache_dtype(job: &Job, purpose: Purpose) -> Result<()> {
    let is_fp8 = job.config.sampler.cache_dtype == CacheDtype::Fp8;
    if is_fp8 && !job.model.shape.is_native() && !job.config.samples_on_servers(purpose) {
        return Err(bad_input(
            "the built-in sampler has an FP8 cache only on the native back end",
            "leave out `sampler.cache_dtype`, or sample on servers",
        ));
    }
    Ok(())
}

/// Launches the servers, if the config has any. `lora` is the largest adapter that will be published.
pub(crate) fn start_inference(
    job: &Job,
    purpose: Purpose,
    lora: LoraSettings,
) -> Result<Starting<'_>> {
    if !job.config.samples_on_servers(purpose) {
        return Ok(Starting { job, purpose, servers: None });
    }
    let mut servers = Servers::new(job, purpose);
    servers.start(lora)?;
    Ok(Starting { job, purpose, servers: Some(servers) })
}

impl<'a> Starting<'a> {
    /// Waits until sampling can begin. The built-in sampler shares `trainer_model`, or else loads a model
    /// of its own. Servers get their adapters through `folder`.
    pub(crate) fn finish(
        self,
        trainer_model: Option<&Decoder>,
        folder: PathBuf,
    ) -> Result<Box<dyn Inference<'a> + 'a>> {
        let Self { job, purpose, servers } = self;
        Ok(match (servers, trainer_model) {
            (Some(servers), _) => Box::new(Remote::new(servers, folder, purpose)?),
            (None, Some(decoder)) => Box::new(BuiltIn::new(job, decoder, purpose)?),
            (None, None) => Box::new(BuiltIn::new(job, &load_decoder(job, true)?, purpose)?),
        })
    }
}
