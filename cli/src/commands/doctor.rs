//! `arc-train doctor`

use std::path::PathBuf;

use anstyle::AnsiColor;
use anyhow::Result;
use arc_data::files::printable;
use clap::Args;

use super::config_args::Overrides;
use crate::python::cluster::AlreadyReported;
use crate::python::doctor::{CheckResult, CheckStatus, run_checks};
use crate::terminal;

/// The width of the first two columns, which hold the check's name and its status.
const COLUMN_WIDTH: usize = 9;

#[derive(Args)]
pub(super) struct DoctorArgs {
    /// The TOML config to check this machine against [default: the config that `init` writes]
    config: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Print one line of JSON for each check: {"check": ..., "status": "ok", "warning" or "failed",
    /// "detail": ..., "hint": ...}
    #[arg(long)]
    json: bool,
}

impl DoctorArgs {
    pub(super) fn run(&self) -> Result<()> {
        let config = self.overrides.load_file_or_defaults(self.config.as_deref())?;

        let mut has_failed = false;
        run_checks(&config, |result| {
            has_failed |= result.status == CheckStatus::Failed;
            if self.json { terminal::print_json(&result) } else { terminal::print(&draw(&result)) }
        })?;

        if has_failed { Err(AlreadyReported(1).into()) } else { Ok(()) }
    }
}

fn draw(result: &CheckResult) -> String {
    let (status, colour) = match result.status {
        CheckStatus::Ok => ("ok", AnsiColor::Green),
        CheckStatus::Warning => ("warning", AnsiColor::Yellow),
        CheckStatus::Failed => ("failed", AnsiColor::Red),
    };
    let style = colour.on_default().bold();
    let check = result.check;
    let detail = printable(&result.detail);

    let mut text = format!("{check:COLUMN_WIDTH$}{style}{status:COLUMN_WIDTH$}{style:#}{detail}\n");
    if let Some(hint) = &result.hint {
        let indent = " ".repeat(2 * COLUMN_WIDTH);
        text += &format!("{indent}hint: {}\n", printable(hint));
    }
    text
}
