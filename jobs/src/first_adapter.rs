//! The adapter that a training stage starts with: a new one, or that of its `start_from`.

use std::path::PathBuf;

use anyhow::Result;
use arc_envs::Preamble;
use arc_files::Fingerprint;
use arc_model::{ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings};
use arc_runfolder::RunFolder;
use arc_setup::Workers;

use crate::student::read_adapter_file;

pub(crate) struct FirstAdapter<'a> {
    folder: Option<PathBuf>,
    /// Its own if it is continued, and else the config's.
    pub(crate) lora: LoraSettings,
    workers: Workers<'a>,
    run: RunFolder<'a>,
}

impl<'a> FirstAdapter<'a> {
    pub(crate) fn find(name: &str, workers: Workers<'a>, run: RunFolder<'a>) -> Result<Self> {
        let folder = run.find_adapter(name)?;
        let lora = folder.as_deref().map_or(Ok(workers.config().lora), LoraSettings::of_adapter)?;
        Ok(Self { folder, lora, workers, run })
    }

    pub(crate) fn fingerprint(&self) -> Result<String> {
        let read = |folder: &PathBuf| read_adapter_file(folder, ADAPTER_WEIGHTS);
        Ok(Fingerprint::of(self.folder.as_ref().map(read).transpose()?))
    }

    pub(crate) fn check_preambles(&self, present: &[Preamble]) -> Result<()> {
        self.folder.iter().try_for_each(|folder| self.run.check_preambles(folder, present))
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
