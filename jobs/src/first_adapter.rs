//! The adapter that a training stage starts with: a new one, or that of its `start_from`.

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::Fingerprint;
use arc_envs::Preamble;
use arc_model::{ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings};
use arc_runfolder::{Identity, RunFolder};

use crate::setup::Workers;
use crate::student::read_adapter_file;

pub(crate) struct FirstAdapter<'a> {
    pub(crate) folder: Option<PathBuf>,
    pub(crate) identity: Identity,
    /// Its own if it is continued, and else the config's.
    pub(crate) lora: LoraSettings,
    workers: Workers<'a>,
    run: RunFolder<'a>,
}

impl<'a> FirstAdapter<'a> {
    pub(crate) fn find(name: &str, workers: Workers<'a>, run: RunFolder<'a>) -> Result<Self> {
        Self::at(run.find_adapter(name)?, workers, run)
    }

    /// A stage that goes on has the adapter that it began with, whatever has become of the original.
    pub(crate) fn of_stage(
        stage: &str,
        restarts: bool,
        workers: Workers<'a>,
        run: RunFolder<'a>,
    ) -> Result<Self> {
        let name = workers.config().start_of(stage);
        let Some(kept) = run.outdated_start(stage).filter(|_| !restarts) else {
            return Self::find(name, workers, run);
        };
        run.progress.note(format!(
            "{name} has changed since {stage} began, which goes on with the copy in {}",
            kept.display()
        ));
        Self::at(Some(kept), workers, run)
    }

    fn at(folder: Option<PathBuf>, workers: Workers<'a>, run: RunFolder<'a>) -> Result<Self> {
        let lora = folder.as_deref().map_or(Ok(workers.config().lora), LoraSettings::of_adapter)?;
        let identity = folder.as_deref().map(Identity::read).transpose()?.unwrap_or_default();
        Ok(Self { folder, identity, lora, workers, run })
    }

    /// Refuses an adapter that does not belong to the model, before anything is written.
    pub(crate) fn check(&self) -> Result<()> {
        self.folder.iter().try_for_each(|folder| self.run.open_adapter(folder).map(drop))
    }

    pub(crate) fn fingerprint(&self) -> Result<String> {
        let read = |folder: &PathBuf| read_adapter_file(folder, ADAPTER_WEIGHTS);
        Ok(Fingerprint::of(self.folder.as_ref().map(read).transpose()?))
    }

    pub(crate) fn compare_prompts(&self, present: &[Preamble]) {
        self.folder
            .iter()
            .for_each(|folder| self.run.compare_prompts(folder, &self.identity, present));
    }

    pub(crate) fn load(&self, decoder: &Decoder) -> Result<Adapter> {
        match &self.folder {
            Some(folder) => self.run.load_adapter(folder, decoder),
            None => {
                self.workers.check_can_stop(decoder)?;
                Ok(Adapter::new(decoder, self.lora, self.run.seed()))
            }
        }
    }
}
