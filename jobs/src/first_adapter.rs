//! The adapter that a training stage starts with: a new one, or the one that its `start_from` names.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input};
use arc_envs::Preamble;
use arc_model::{ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings};
use arc_runfolder::Identity;
use arc_trainer::Trainer;

use crate::inference::read_adapter_file;
use crate::job::Job;

pub(crate) struct FirstAdapter<'a> {
    job: &'a Job,
    /// `None` for a new adapter.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) identity: Identity,
    /// The rank and alpha of the adapter that is continued, or else those of the config.
    pub(crate) lora: LoraSettings,
}

impl<'a> FirstAdapter<'a> {
    /// `checkpoint` is a name such as `base` or `sft`, or a folder.
    pub(crate) fn named(job: &'a Job, checkpoint: &str) -> Result<Self> {
        Self::in_folder(job, job.run_folder().find_adapter(checkpoint)?)
    }

    /// A stage that resumes has the adapter that it began with, whatever has become of the original.
    /// One that `restarts` takes the original as it is now.
    pub(crate) fn of_stage(job: &'a Job, stage: &str, restarts: bool) -> Result<Self> {
        let name = job.config.start_of(stage);
        let Some(kept) = job.run_folder().outdated_start(stage).filter(|_| !restarts) else {
            return Self::named(job, name);
        };
        job.host.progress.note(format!(
            "{name} has changed since {stage} began, which goes on with the copy in {}",
            kept.display()
        ));
        Self::in_folder(job, Some(kept))
    }

    fn in_folder(job: &'a Job, folder: Option<PathBuf>) -> Result<Self> {
        let (lora, identity) = match &folder {
            Some(folder) => (LoraSettings::of_adapter(folder)?, Identity::read(folder)?),
            None => (job.config.lora.size(), Identity::default()),
        };
        Ok(Self { job, folder, identity, lora })
    }

    /// Refuses an adapter that does not belong to the model, before anything is written.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(folder) = &self.folder {
            self.job.run_folder().open_adapter(folder)?;
        }
        Ok(())
    }

    pub(crate) fn fingerprint(&self) -> Result<String> {
        let read = |folder: &PathBuf| read_adapter_file(folder, ADAPTER_WEIGHTS);
        Ok(Fingerprint::of(self.folder.as_ref().map(read).transpose()?))
    }

    /// Warns if the adapter was trained with other system prompts or tools than the `present` ones.
    pub(crate) fn compare_prompts(&self, present: &[Preamble]) {
        if let Some(folder) = &self.folder {
            self.job.run_folder().compare_prompts(folder, &self.identity, present);
        }
    }

    pub(crate) fn load(&self, decoder: &Decoder) -> Result<Adapter> {
        match &self.folder {
            Some(folder) => self.job.run_folder().load_adapter(folder, decoder),
            None => {
                self.check_can_stop(decoder)?;
                Ok(Adapter::new(decoder, self.lora, self.job.config.run.seed))
            }
        }
    }

    /// The trainer as `checkpoint` left it. Without a checkpoint it is a new one, for this adapter.
    pub(crate) fn trainer<'d>(
        &self,
        decoder: &'d Decoder,
        checkpoint: Option<PathBuf>,
    ) -> Result<Trainer<'d>> {
        let adapter = match &checkpoint {
            Some(checkpoint) => Adapter::load(&checkpoint.join("adapter"), decoder)?,
            None => self.load(decoder)?,
        };
        let config = &self.job.config;
        let mut trainer = Trainer::new(decoder, adapter, config.trainer, config.optimizer);
        if let Some(checkpoint) = &checkpoint {
            trainer.load_optimizer(checkpoint)?;
        }
        Ok(trainer)
    }

    /// Refuses a base model whose stop token pre-training never saw, such as Qwen3-14B-Base.
    fn check_can_stop(&self, decoder: &Decoder) -> Result<()> {
        let model = &self.job.model;
        let stop_id = model.format.stop_id();
        let twins = decoder.twins_of(stop_id);
        if twins == 0 {
            return Ok(());
        }
        let message = format!(
            "{} cannot learn to end a turn: its output layer does not tell {} from {twins} other \
             tokens, and LoRA leaves that layer alone",
            model.settings.name,
            model.format.decode(&[stop_id]),
        );
        let hint = "use the model's chat version, such as Qwen3-14B and not Qwen3-14B-Base";
        Err(bad_input(message, hint))
    }
}
