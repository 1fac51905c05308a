use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::options::NamedConfig;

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
    /// sft, rl, a step such as rl/step-000010, or an adapter's folder [default: the last stage]
    #[arg(long, value_name = "NAME")]
    checkpoint: Option<String>,
}

impl Export {
    pub(super) fn run(&self) -> Result<()> {
        self.config.job()?.export(self.checkpoint.as_deref(), &self.out, self.merge)
    }
}
