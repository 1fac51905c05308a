//! `arc-train rl`

use anyhow::Result;
use arc_jobs::{Pilot, WorkKind};
use clap::Args;

use super::config_args::{ConfigOrLatest, adopt_for_stage};
use super::job_setup::run_on_ranks;
use super::sft::print_last_metrics;
use crate::figures::percent;
use crate::table::facts;
use crate::terminal;

#[derive(Args)]
pub(super) struct RlArgs {
    #[command(flatten)]
    config: ConfigOrLatest,
    /// Run one trial step without saving it, and report the pass rate, the share of groups whose
    /// rewards differ, and the projected hours
    #[arg(long)]
    pilot: bool,
    /// Print the last step's metrics, or the pilot's figures, as JSON
    #[arg(long)]
    json: bool,
    /// Resume from this step's checkpoint, and move the later steps to set-aside/. With 0, RL starts
    /// again from the beginning
    #[arg(long, value_name = "STEP", conflicts_with = "pilot")]
    from_step: Option<u64>,
}

impl RlArgs {
    pub(super) fn run(&self) -> Result<()> {
        let restarts = self.pilot || self.from_step == Some(0);
        let config = adopt_for_stage(self.config.load()?, "rl", restarts)?;
        let stage_dir = config.run.dir.join("rl");

        run_on_ranks(config, WorkKind::Rl, |job| {
            if self.pilot {
                return arc_jobs::rl_pilot(job, |pilot| self.print_pilot(pilot));
            }
            arc_jobs::rl(job, self.from_step)?;
            if self.json { print_last_metrics(&stage_dir) } else { Ok(()) }
        })
    }

    fn print_pilot(&self, pilot: &Pilot) -> Result<()> {
        if self.json {
            return terminal::print_json(pilot);
        }

        let Pilot { episodes, groups, sampling_seconds, update_seconds, .. } = pilot;
        let step_time =
            format!("{sampling_seconds:.1} s to sample, {update_seconds:.1} s to update");
        terminal::print(&facts(&[
            ("pass rate", format!("{} over {episodes} episodes", percent(pilot.pass_rate))),
            ("mixed groups", format!("{} of {groups}", percent(pilot.mixed_share))),
            ("a step", step_time),
            ("all steps", format!("{:.1} hours", pilot.projected_hours)),
        ]))
    }
}
