//! `arc-train iterate`

use anyhow::Result;
use arc_runfolder::{has_begun, has_finished};
use arc_settings::Config;
use clap::Args;

use super::config_args::{RequiredConfig, adopt_from_checkpoints};
use super::job_setup::cpu_job;
use crate::python::cluster::run_command;
use crate::terminal;

#[derive(Args)]
pub(super) struct IterateArgs {
    #[command(flatten)]
    config: RequiredConfig,
}

impl IterateArgs {
    pub(super) fn run(&self) -> Result<()> {
        let config = self.config.load()?;
        let first_student = config.iterate.start_from.clone();
        let job = cpu_job(adopt_from_checkpoints(config, [first_student])?)?;

        let rounds = arc_jobs::rounds(&job)?;
        for (number, round) in (1..).zip(&rounds) {
            terminal::note(&format!("round {number} of {}", rounds.len()));
            run_round(round)?;
        }
        Ok(())
    }
}

/// Runs `distill` and then `sft`, each as a child process, because each has its own ranks and devices.
fn run_round(config: &Config) -> Result<()> {
    // Later rounds build on a finished round, so it must not change.
    if has_finished(&config.run.dir, "sft") {
        return Ok(());
    }

    let config_path = config.run.dir.join("round.toml");
    config.write_privately(&config_path, &config.to_file()?.to_string())?;
    let config_argument = config_path.to_string_lossy();

    // Once SFT has begun, more traces would change the data that it resumes on.
    if !has_begun(&config.run.dir, "sft") {
        let student_flag = format!("--checkpoint={}", config.sft.start_from);
        run_command(&["distill", &student_flag, "--", &config_argument])?;
    }
    run_command(&["sft", "--", &config_argument])
}
