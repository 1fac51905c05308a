use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_runfolder::{Report as Page, Room, trained_chat_format};
use clap::Args;

use super::options::{Force, require_ending};
use crate::python::host;
use crate::{progress, terminal};

#[derive(Args)]
pub(super) struct Report {
    /// The run folders, which may still be going
    #[arg(value_name = "RUN_DIR", required = true)]
    runs: Vec<PathBuf>,
    /// The file to write [default: report.html in the first]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
    /// The most episodes in the page. Of more, it takes an even sample
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_episodes: usize,
    /// The most megabytes that the episodes take in the page
    #[arg(long, value_name = "N", default_value_t = 50)]
    max_megabytes: usize,
    /// The model whose tokenizer spells the tokens [default: the run's]
    #[arg(long)]
    model: Option<String>,
}

impl Report {
    pub(super) fn run(&self) -> Result<()> {
        let first = &self.runs[0];
        let out = self.out.clone().unwrap_or_else(|| first.join("report.html"));
        require_ending(&out, "html", "HTML")?;
        let format_of = &|run: &Path, own_model: Option<&str>| {
            let model = self.model.as_deref().or(own_model);
            model.map(|model| host::chat_format(model, trained_chat_format(run))).transpose()
        };
        // A model that was named must be found. Without the run's own, only the tokens are missing.
        format_of(first, None)?;
        let bytes = self.max_megabytes.saturating_mul(1_000_000);
        let room = Room { episodes: self.max_episodes, bytes };
        let progress = &progress::on_stderr(first);
        let write = || Page { runs: &self.runs, room, format_of, progress }.write(&out);
        match &self.out {
            Some(out) => self.force.write("report", out, &[], write)?,
            None => write()?,
        }
        terminal::note(&format!("the report is in {}", out.display()));
        Ok(())
    }
}
