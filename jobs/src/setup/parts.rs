use arc_runfolder::BaseModel;
use arc_runfolder::Progress;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use arc_data::puzzles::Catalog;
use arc_masking::ChatFamily;
use arc_rollout::{Budget, CancellationToken};
use arc_settings::Config;
use arc_trainer::ranks::Followers;

use crate::setup::datasets::Datasets;
use crate::setup::hardware::Hardware;
use crate::setup::host::{Device, Host, Machine, Plugins, Shaper};
use crate::setup::puzzles::Puzzles;
use crate::setup::teachers::Teachers;
use crate::setup::workers::Workers;

/// Owns what a config's jobs share, and lends each the parts that it uses.
pub struct Setup {
    pub config: Config,
    pub model: BaseModel,
    pub progress: Progress,
    pub plugins: Plugins,
    pub machine: Machine,
    pub(crate) budget: Budget,
    pub(crate) device: Device,
    catalog: Catalog,
    peak_memory: fn() -> Option<u64>,
    followers: Followers,
    cancellation: CancellationToken,
    python: PathBuf,
    free_at_start: OnceLock<Option<u64>>,
}

impl Setup {
    /// Checks the config, and reads the model's config and tokenizer. `format` is the chat format
    /// that the run has had so far, if that need not be its template's.
    pub fn new(
        config: Config,
        host: Host,
        machine: Machine,
        format: Option<ChatFamily>,
    ) -> Result<Self> {
        let Host { catalog, python, progress, fetch, device, peak_memory, mut followers, plugins } =
            host;
        config.validate()?;
        let model = BaseModel::open(&config, format, fetch, machine.transformers)?;
        model.format.warnings().iter().cloned().for_each(progress.warner());
        let budget = config.budget(model.shape.positions())?;
        let cancellation = CancellationToken::default();
        followers.forward_signals_to(cancellation.cell());
        let free_at_start = OnceLock::new();
        Ok(Self {
            config,
            model,
            progress,
            plugins,
            machine,
            budget,
            device,
            catalog,
            peak_memory,
            followers,
            cancellation,
            python,
            free_at_start,
        })
    }

    pub fn run_folder(&self) -> arc_runfolder::RunFolder<'_> {
        arc_runfolder::RunFolder::new(&self.config, &self.model, &self.progress, self.plugins.wandb)
    }

    /// Loads the function of `rl.shaping`, if there is one.
    pub fn shaper(&self) -> Result<Option<Shaper>> {
        self.config.rl.shaping.function.as_deref().map(self.plugins.shaper).transpose()
    }

    pub(crate) fn hardware(&self) -> Hardware<'_> {
        let Self { ref config, budget, device, machine, .. } = *self;
        Hardware { config, shape: &self.model.shape, budget, device, machine }
    }

    pub fn datasets(&self) -> Datasets<'_> {
        let Self { config, catalog, progress, model, .. } = self;
        Datasets {
            config,
            catalog,
            progress,
            format: &model.format,
            budget: self.budget,
            plugins: self.plugins,
        }
    }

    pub fn puzzles(&self) -> Puzzles<'_> {
        let Self { ref config, ref python, ref progress, ref cancellation, budget, .. } = *self;
        Puzzles { config, python, progress, format: &self.model.format, budget, cancellation }
    }

    pub fn teachers(&self) -> Teachers<'_> {
        let Self { config, progress, cancellation, .. } = self;
        Teachers { config, progress, cancellation }
    }

    pub fn workers(&self) -> Workers<'_> {
        let Self { model, followers, progress, cancellation, free_at_start, .. } = self;
        let (hardware, peak_memory) = (self.hardware(), self.peak_memory);
        Workers { hardware, model, followers, progress, cancellation, peak_memory, free_at_start }
    }
}
