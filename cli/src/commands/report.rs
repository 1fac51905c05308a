//! `arc-train report`

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_runfolder::{Report, Room, trained_chat_format};
use clap::Args;

use super::output_file::{Overwrite, require_extension};
use crate::python::hub;
use crate::{progress, terminal};

#[derive(Args)]
pub(super) struct ReportArgs {
    /// The folders of the runs to report on. A run may still be training
    #[arg(value_name = "RUN_DIR", required = true)]
    runs: Vec<PathBuf>,
    /// The HTML file to write [default: report.html in the first run's folder]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    /// The maximum number of episodes in the report. If there are more, an even sample is taken
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_episodes: usize,
    /// The maximum size of the episodes in the report, in megabytes
    #[arg(long, value_name = "N", default_value_t = 50)]
    max_megabytes: usize,
    /// The model whose tokenizer decodes the episodes' tokens [default: the run's model]
    #[arg(long)]
    model: Option<String>,
}

impl ReportArgs {
    pub(super) fn run(&self) -> Result<()> {
        let first_run = &self.runs[0];
        let out = self.out.clone().unwrap_or_else(|| first_run.join("report.html"));
        require_extension(&out, "html", "HTML")?;

        let format_of = &|run: &Path, run_model: Option<&str>| {
            let model = self.model.as_deref().or(run_model);
            model.map(|model| hub::chat_format(model, trained_chat_format(run))).transpose()
        };
        // A `--model` that cannot be found is an error. If a run's own model cannot be found, the
        // report only leaves out the tokens.
        format_of(first_run, None)?;

        let bytes = self.max_megabytes.saturating_mul(1_000_000);
        let room = Room { episodes: self.max_episodes, bytes };
        let progress = &progress::on_stderr(first_run);
        let write = || Report { runs: &self.runs, room, format_of, progress }.write(&out);
        if self.out.is_some() {
            self.overwrite.guard("report", &out, &[], write)?;
        } else {
            write()?;
        }

        terminal::note(&format!("the report is in {}", out.display()));
        Ok(())
    }
}
