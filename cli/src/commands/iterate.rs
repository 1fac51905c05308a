use anyhow::Result;
use arc_runfolder::{has_begun, has_finished};
use clap::Args;

use super::options::{NamedConfig, for_checkpoints, job_on};
use crate::python::cluster::run_command;
use crate::python::host;
use crate::terminal;

#[derive(Args)]
pub(super) struct Iterate {
    #[command(flatten)]
    config: NamedConfig,
}

impl Iterate {
    /// Each stage is a process of its own, as each has its own ranks and devices.
    pub(super) fn run(&self) -> Result<()> {
        let config = self.config.load()?;
        let first = config.iterate.start_from.clone();
        let job = job_on(for_checkpoints(config, [first])?, host::cpu()?)?;
        let rounds = arc_jobs::rounds(&job)?;
        for (number, config) in (1..).zip(&rounds) {
            let path = config.run.dir.join("round.toml");
            terminal::note(&format!("round {number} of {}", rounds.len()));
            // Later rounds build on this one, so it is closed once it has finished.
            if has_finished(&config.run.dir, "sft") {
                continue;
            }
            config.write_privately(&path, &config.to_file()?.to_string())?;
            // More traces would be other data than its training began with.
            if !has_begun(&config.run.dir, "sft") {
                let student = format!("--checkpoint={}", config.sft.start_from);
                run_command(&["distill", &student, "--", &path.to_string_lossy()])?;
            }
            run_command(&["sft", "--", &path.to_string_lossy()])?;
        }
        Ok(())
    }
}
