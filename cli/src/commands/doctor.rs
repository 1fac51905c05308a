use std::path::PathBuf;

use anstyle::AnsiColor;
use anyhow::Result;
use arc_data::files::printable;
use clap::Args;

use super::options::Settings;
use crate::python::cluster::Reported;
use crate::python::doctor::{Finding, Status, examine};
use crate::terminal;

#[derive(Args)]
pub(super) struct Doctor {
    /// The TOML file of the run that is planned [default: what `init` writes]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// Print a line of JSON per check: {"check": ..., "status": "ok", "warning" or "failed", "detail": ..., "hint": ...}
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub(super) fn run(&self) -> Result<()> {
        let mut has_failed = false;
        examine(&self.settings.load(self.config.as_deref())?, |finding| {
            has_failed |= finding.status == Status::Failed;
            if self.json {
                terminal::print_json(&finding)
            } else {
                terminal::print(&draw(&finding))
            }
        })?;
        if has_failed { Err(Reported(1).into()) } else { Ok(()) }
    }
}

fn draw(Finding { check, status, detail, hint, .. }: &Finding) -> String {
    let (word, colour) = match status {
        Status::Ok => ("ok", AnsiColor::Green),
        Status::Warning => ("warning", AnsiColor::Yellow),
        Status::Failed => ("failed", AnsiColor::Red),
    };
    let style = colour.on_default().bold();
    let hint = hint.iter().map(|hint| format!("{:18}hint: {}\n", "", printable(hint)));
    format!("{check:9}{style}{word:9}{style:#}{}\n{}", printable(detail), String::from_iter(hint))
}
