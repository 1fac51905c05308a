//! `arc-train sft`

use std::path::Path;

use anyhow::Result;
use arc_data::files::read_records;
use arc_jobs::WorkKind;
use clap::Args;

use super::config_args::{RequiredConfig, adopt_for_stage};
use super::job_setup::run_on_ranks;
use crate::terminal;

#[derive(Args)]
pub(super) struct SftArgs {
    #[command(flatten)]
    config: RequiredConfig,
    /// Print the last step's metrics as JSON
    #[arg(long)]
    json: bool,
}

impl SftArgs {
    pub(super) fn run(&self) -> Result<()> {
        let config = adopt_for_stage(self.config.load()?, "sft", false)?;
        let stage_dir = config.run.dir.join("sft");

        run_on_ranks(config, WorkKind::Sft, |job| {
            arc_jobs::sft(job)?;
            if self.json { print_last_metrics(&stage_dir) } else { Ok(()) }
        })
    }
}

/// Prints the metrics of the stage's last recorded step, or `{}` if a crash has left none readable.
pub(super) fn print_last_metrics(stage_dir: &Path) -> Result<()> {
    let last_line = read_records(&stage_dir.join("metrics.jsonl"))?.last();
    let metrics = last_line.and_then(|line| line.parse_strict().ok());
    terminal::print_json(&metrics.unwrap_or_else(|| serde_json::json!({})))
}
