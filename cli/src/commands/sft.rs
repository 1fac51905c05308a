use std::path::Path;

use anyhow::Result;
use arc_data::files::read_records;
use clap::Args;

use super::options::{NamedConfig, for_stage, on_ranks};
use crate::python::cluster::Work;
use crate::terminal;

#[derive(Args)]
pub(super) struct Sft {
    #[command(flatten)]
    config: NamedConfig,
    /// Print the last step's metrics as JSON
    #[arg(long)]
    json: bool,
}

impl Sft {
    pub(super) fn run(&self) -> Result<()> {
        let config = for_stage(self.config.load()?, "sft", false)?;
        let stage = config.run.dir.join("sft");
        on_ranks(config, Work::Sft, |job| {
            arc_jobs::sft(job)?;
            if self.json { print_last_metrics(&stage) } else { Ok(()) }
        })
    }
}

/// Those of the last step that is on record, or an empty object if a crash tore every line.
pub(super) fn print_last_metrics(stage: &Path) -> Result<()> {
    let last = read_records(&stage.join("metrics.jsonl"))?.last();
    let metrics = last.and_then(|line| line.parse_strict().ok());
    terminal::print_json(&metrics.unwrap_or_else(|| serde_json::json!({})))
}
