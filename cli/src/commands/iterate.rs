use anyhow::Result;
use arc_bindings::cluster::run_command;
use arc_files::write_file;
use clap::Args;

use super::options::NamedConfig;
use crate::terminal;

#[derive(Args)]
pub(super) struct Iterate {
    #[command(flatten)]
    config: NamedConfig,
}

impl Iterate {
    /// Each stage is a process of its own, as each has its own ranks and devices.
    pub(super) fn run(&self) -> Result<()> {
        let rounds = self.config.job()?.rounds()?;
        for (number, config) in (1..).zip(&rounds) {
            let path = config.run.dir.join("round.toml");
            terminal::note(&format!("round {number} of {}", rounds.len()));
            write_file(&path, config.to_file()?.to_string())?;
            let student = format!("--checkpoint={}", config.sft.start_from);
            run_command(&["distill", &student, "--", &path.to_string_lossy()])?;
            run_command(&["sft", "--", &path.to_string_lossy()])?;
        }
        Ok(())
    }
}
