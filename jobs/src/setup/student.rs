//! Chooses and starts what samples the student.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{Decoder, LoraSettings};
use arc_settings::Purpose;

use crate::setup::built_in::BuiltIn;
use crate::setup::inference::Inference;
use crate::setup::remote::Remote;
use crate::setup::servers::Servers;
use crate::setup::workers::Workers;

/// An [`Inference`] that is starting. Servers take minutes, in which a trainer can load its model.
pub struct Starting<'a> {
    workers: Workers<'a>,
    purpose: Purpose,
    servers: Option<Servers<'a>>,
}

impl<'a> Workers<'a> {
    /// Refuses a way of sampling that cannot work, and warns of settings that it would ignore.
    pub fn check_sampling(&self, purpose: Purpose) -> Result<()> {
        let config = self.hardware.config;
        config.ignored_settings(purpose).into_iter().for_each(self.progress.warner());
        match purpose {
            Purpose::TeacherEval => Ok(()),
            _ if config.samples_on_servers(purpose) => {
                Servers::of_purpose(*self, purpose).check_quantization()
            }
            Purpose::Rl if config.model.shard == Some(true) => Err(bad_input(
                "the built-in sampler needs the whole model on each rank, and `model.shard` is set",
                "set `servers.api`, or leave out `model.shard`",
            )),
            _ => self.hardware.sampler_memory(purpose, None).map(drop),
        }
    }

    /// `lora` is the largest adapter that will be published.
    pub fn start_inference(self, purpose: Purpose, lora: LoraSettings) -> Result<Starting<'a>> {
        let mut servers = self
            .hardware
            .config
            .samples_on_servers(purpose)
            .then(|| Servers::of_purpose(self, purpose));
        servers.iter_mut().try_for_each(|servers| servers.start(lora))?;
        Ok(Starting { workers: self, purpose, servers })
    }
}

impl<'a> Starting<'a> {
    /// The built-in sampler shares the trainer's model, or else loads one. Servers get their
    /// adapters through `folder`.
    pub fn finish(
        self,
        trainers: Option<&Decoder>,
        folder: PathBuf,
    ) -> Result<Box<dyn Inference<'a> + 'a>> {
        let Self { workers, purpose, servers } = self;
        Ok(match (servers, trainers) {
            (Some(servers), _) => Box::new(Remote::new(servers, folder, purpose)?),
            (None, Some(decoder)) => Box::new(BuiltIn::new(workers, decoder, purpose)?),
            (None, None) => Box::new(BuiltIn::new(workers, &workers.load_decoder(true)?, purpose)?),
        })
    }
}
