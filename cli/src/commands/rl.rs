use anyhow::Result;
use arc_bindings::cluster::Work;
use arc_jobs::{Job, Pilot};
use clap::Args;

use super::options::{AnyConfig, on_ranks};
use crate::table::{facts, percent};
use crate::terminal;

#[derive(Args)]
pub(super) struct Rl {
    #[command(flatten)]
    config: AnyConfig,
    /// Take one step and throw it away: report the pass rate, mixed groups and projected hours
    #[arg(long)]
    pilot: bool,
    /// Print the pilot's figures as JSON
    #[arg(long, requires = "pilot")]
    json: bool,
    /// Go back to this step's checkpoint, and set the later ones aside
    #[arg(long, value_name = "STEP", conflicts_with = "pilot")]
    resume_from: Option<u64>,
}

impl Rl {
    pub(super) fn run(&self) -> Result<()> {
        let lead = |job: &Job| match self.resume_from {
            Some(step) => job.rl_from(step),
            None if self.pilot => job.pilot(|pilot| self.show(pilot)),
            None => job.rl(),
        };
        on_ranks(self.config.load()?, Work::Rl, lead)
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
