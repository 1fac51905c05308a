//! `arc-train distill`

use anyhow::Result;
use arc_data::files::bad_input;
use arc_jobs::{DistillPilot, Job, WorkKind};
use arc_rollout::servers::TeacherApi;
use arc_runfolder::TEACHER;
use arc_settings::Config;
use clap::Args;

use super::config_args::{RequiredConfig, adopt_from_checkpoints};
use super::job_setup::{cpu_job, run_on_ranks};
use super::parsers::within;
use crate::figures::share;
use crate::table::facts;
use crate::terminal;

#[derive(Args)]
pub(super) struct DistillArgs {
    #[command(flatten)]
    config: RequiredConfig,
    /// Make one attempt at this many tasks (20 if no number is given), and report the yield and the
    /// projected cost of all tasks
    #[arg(
        long,
        value_name = "TASKS",
        num_args = 0..=1,
        default_missing_value = "20",
        value_parser = within(1, 1 << 30)
    )]
    pilot: Option<usize>,
    /// Collect the solutions of this checkpoint instead of the teacher's: base, sft, rl, best or an
    /// adapter's folder. It is sampled with the settings of `[eval]`
    #[arg(long, conflicts_with = "pilot")]
    checkpoint: Option<String>,
    /// Print the yield as JSON
    #[arg(long)]
    json: bool,
}

impl DistillArgs {
    pub(super) fn run(&self) -> Result<()> {
        let config = self.config.load()?;
        let teacher_plays = self.checkpoint.as_deref().is_none_or(|name| name == TEACHER);
        if teacher_plays && config.teacher.api == TeacherApi::Local {
            return self.distill_local_teacher(config);
        }
        if let Some(checkpoint) = &self.checkpoint {
            let config = adopt_from_checkpoints(config, [checkpoint])?;
            return run_on_ranks(config, WorkKind::Eval, |job| self.distill(job));
        }

        let job = cpu_job(config)?;
        match self.pilot {
            Some(task_count) => self.print_pilot(&arc_jobs::distill_pilot(&job, task_count)?),
            None => self.distill(&job),
        }
    }

    fn distill_local_teacher(&self, config: Config) -> Result<()> {
        if self.pilot.is_some() {
            let hint = "leave it out: `distill` can be stopped at any time, and goes on from there";
            return Err(bad_input("--pilot projects a bill, and a local teacher sends none", hint));
        }
        let config = cpu_job(config)?.local_teachers_config();
        run_on_ranks(config, WorkKind::Eval, |job| self.distill(job))
    }

    fn distill(&self, job: &Job) -> Result<()> {
        let found = arc_jobs::distill(job, self.checkpoint.as_deref())?;
        if self.json { terminal::print_json(&found) } else { Ok(()) }
    }

    fn print_pilot(&self, pilot: &DistillPilot) -> Result<()> {
        if self.json {
            return terminal::print_json(pilot);
        }

        let DistillPilot { found, usage, .. } = pilot;
        let one_attempt_each = format!(
            "{:.0} traces from {} tasks, costing {:.2}",
            pilot.projected_traces, pilot.tasks, pilot.projected_cost
        );
        terminal::print(&facts(&[
            ("confirmed", share(found.confirmed(), found.episodes)),
            ("unfinished", share(found.unfinished, found.episodes)),
            ("tokens", format!("{} read, {} written", usage.input_tokens, usage.output_tokens)),
            ("cost", format!("{:.2}", pilot.cost)),
            ("one attempt each", one_attempt_each),
            ("all attempts", format!("at most about {:.2}", pilot.projected_most_cost)),
        ]))
    }
}
