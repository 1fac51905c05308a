//! A config that has been checked, with its model's description and the host that it runs on.

use std::sync::OnceLock;

use anyhow::Result;
use arc_rollout::{Budget, CancellationToken};
use arc_runfolder::{BaseModel, Fetch, RunFolder, legacy_chat_format};
use arc_settings::Config;

use crate::host::Host;

/// What every command starts from. It holds no weights, data or processes: each command loads those
/// that it needs.
pub struct Job {
    pub(crate) config: Config,
    pub(crate) host: Host,
    pub(crate) model: BaseModel,
    /// The size of an episode, which by default depends on the model.
    pub(crate) budget: Budget,
    /// Set by a signal, a deadline or a fatal failure, to end the work on all threads.
    pub(crate) cancellation: CancellationToken,
    free_gpu_bytes: OnceLock<Option<u64>>,
}

impl Job {
    /// Checks the config, and reads the model's config and tokenizer.
    ///
    /// `fetch` finds the model's folder. It is asked for the weights only after a command has checked
    /// its data, so that a mistake there costs no download.
    pub fn new(config: Config, mut host: Host, fetch: Fetch) -> Result<Self> {
        config.validate()?;
        let format = legacy_chat_format(&config.run.dir);
        let model = BaseModel::open(&config, format, fetch, host.plugins.transformers)?;
        for warning in model.format.warnings() {
            host.progress.warn(warning);
        }
        let budget = config.budget(model.shape.positions())?;

        let cancellation = CancellationToken::default();
        host.followers.forward_signals_to(cancellation.cell());
        Ok(Self { config, host, model, budget, cancellation, free_gpu_bytes: OnceLock::new() })
    }

    pub(crate) fn run_folder(&self) -> RunFolder<'_> {
        RunFolder::new(&self.config, &self.model, &self.host.progress, self.host.plugins.wandb)
    }

    /// What other programs had left of the GPU when this was first asked, before the model was loaded.
    pub(crate) fn free_gpu_bytes(&self) -> Option<u64> {
        *self.free_gpu_bytes.get_or_init(self.host.machine.free_gpu_bytes)
    }
}
