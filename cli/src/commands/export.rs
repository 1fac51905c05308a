//! `arc-train export`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::files::printable;
use arc_jobs::ExportKind;
use clap::Args;

use super::config_args::{RequiredConfig, adopt_from_checkpoints};
use super::job_setup::cpu_job;
use crate::python::hub;
use crate::terminal;

#[derive(Args)]
pub(super) struct ExportArgs {
    #[command(flatten)]
    config: RequiredConfig,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Merge the adapter into the base weights, and write a whole model
    #[arg(long)]
    merge: bool,
    /// Write the merged model even if rounding loses more than a tenth of the adapter's update
    #[arg(long, requires = "merge")]
    allow_lost_update: bool,
    /// The checkpoint to export: sft, rl, best, a step such as rl/step-000010, or an adapter's folder
    /// [default: the last stage]
    #[arg(long, value_name = "NAME")]
    checkpoint: Option<String>,
    /// Also upload the folder to this repository on the Hugging Face hub. A new repository is private
    #[arg(long, value_name = "OWNER/NAME")]
    push: Option<String>,
    /// Create the repository as public, or allow the upload to an existing public repository
    #[arg(long, requires = "push")]
    public: bool,
}

impl ExportArgs {
    pub(super) fn run(&self) -> Result<()> {
        let kind = if self.merge {
            ExportKind::Merged { allows_lost_update: self.allow_lost_update }
        } else {
            ExportKind::Adapter
        };
        let config = adopt_from_checkpoints(self.config.load()?, &self.checkpoint)?;
        arc_jobs::export(&cpu_job(config)?, self.checkpoint.as_deref(), &self.out, kind)?;

        if let Some(repository) = &self.push {
            let url = hub::push(&self.out, repository, self.public)?;
            terminal::print(&format!("{}\n", printable(&url)))?;
        }
        Ok(())
    }
}
