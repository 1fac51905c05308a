use std::path::PathBuf;

use anyhow::Result;
use arc_jobs::ExportKind;
use clap::Args;

use super::options::{NamedConfig, for_checkpoints, job_on};
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct Export {
    #[command(flatten)]
    config: NamedConfig,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Write a whole model, with the adapter added to its weights
    #[arg(long)]
    merge: bool,
    /// Write a merged model even if rounding takes away more than a tenth of the update
    #[arg(long, requires = "merge")]
    allow_lost_update: bool,
    /// sft, rl, best, a step such as rl/step-000010, or an adapter's folder [default: the last stage]
    #[arg(long, value_name = "NAME")]
    checkpoint: Option<String>,
    /// Then upload the folder to the Hugging Face hub, as this model. A new one is private
    #[arg(long, value_name = "OWNER/NAME")]
    push: Option<String>,
    /// Make a new model on the hub public, or upload to one that is
    #[arg(long, requires = "push")]
    public: bool,
}

impl Export {
    pub(super) fn run(&self) -> Result<()> {
        let kind = if self.merge {
            ExportKind::Merged { allows_lost_update: self.allow_lost_update }
        } else {
            ExportKind::Adapter
        };
        let config = for_checkpoints(self.config.load()?, &self.checkpoint)?;
        arc_jobs::export(
            &job_on(config, host::cpu()?)?,
            self.checkpoint.as_deref(),
            &self.out,
            kind,
        )?;
        let Some(name) = &self.push else { return Ok(()) };
        terminal::print(&format!(
            "{}\n",
            arc_data::files::printable(&host::push(&self.out, name, self.public)?)
        ))
    }
}
