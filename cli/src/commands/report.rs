use std::path::PathBuf;

use anyhow::Result;
use arc_bindings::host;
use arc_runfolder::{Report as Page, trained_chat_format};
use clap::Args;

use super::options::require_ending;
use crate::{progress, terminal};

#[derive(Args)]
pub(super) struct Report {
    /// The run folders, which may still be going. The episodes are those of the first
    #[arg(value_name = "RUN_DIR", required = true)]
    runs: Vec<PathBuf>,
    /// The file to write [default: report.html in the first]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The most episodes in the page. Of more, it takes an even sample
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_episodes: usize,
    /// The model whose tokenizer spells the tokens [default: the run's]
    #[arg(long)]
    model: Option<String>,
}

impl Report {
    pub(super) fn run(&self) -> Result<()> {
        let (run, others) = self.runs.split_first().expect("one is required");
        let out = self.out.clone().unwrap_or_else(|| run.join("report.html"));
        require_ending(&out, "html", "HTML")?;
        let format_of = &|model: &str| host::chat_format_as(model, trained_chat_format(run));
        let format = self.model.as_deref().map(format_of).transpose()?;
        let (max_episodes, progress) = (self.max_episodes, &progress::on_stderr(run));
        Page { run, max_episodes, format, format_of, progress }.write_with(others, &out)?;
        terminal::note(&format!("the report is in {}", out.display()));
        Ok(())
    }
}
