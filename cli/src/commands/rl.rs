use anyhow::Result;
use arc_jobs::Pilot;
use clap::Args;

use super::options::{AnyConfig, for_stage, on_ranks};
use super::sft::print_last_metrics;
use crate::python::cluster::Work;
use crate::table::{facts, percent};
use crate::terminal;

#[derive(Args)]
pub(super) struct Rl {
    #[command(flatten)]
    config: AnyConfig,
    /// Take one step and throw it away: report the pass rate, mixed groups and projected hours
    #[arg(long)]
    pilot: bool,
    /// Print the last step's metrics, or the pilot's figures, as JSON
    #[arg(long)]
    json: bool,
    /// Go back to this step's checkpoint, or with 0 to the start, and set the later steps aside
    #[arg(long, value_name = "STEP", conflicts_with = "pilot")]
    from_step: Option<u64>,
}

impl Rl {
    pub(super) fn run(&self) -> Result<()> {
        let restarts = self.pilot || self.from_step == Some(0);
        let config = for_stage(self.config.load()?, "rl", restarts)?;
        let stage = config.run.dir.join("rl");
        on_ranks(config, Work::Rl, |job| {
            if self.pilot {
                return arc_jobs::rl_pilot(job, |pilot| self.show(pilot));
            }
            arc_jobs::rl(job, self.from_step)?;
            if self.json { print_last_metrics(&stage) } else { Ok(()) }
        })
    }

    fn show(&self, pilot: &Pilot) -> Result<()> {
        if self.json {
            return terminal::print_json(pilot);
        }
        let Pilot { episodes, groups, sampling_seconds: sample, update_seconds: update, .. } =
            pilot;
        terminal::print(&facts(&[
            ("pass rate", format!("{} over {episodes} episodes", percent(pilot.pass_rate))),
            ("mixed groups", format!("{} of {groups}", percent(pilot.mixed_share))),
            ("a step", format!("{sample:.1} s to sample, {update:.1} s to update")),
            ("all steps", format!("{:.1} hours", pilot.projected_hours)),
        ]))
    }
}
