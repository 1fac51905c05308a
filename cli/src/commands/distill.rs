use anyhow::Result;
use arc_jobs::DistillPilot;
use clap::Args;

use super::options::{NamedConfig, for_checkpoints, on_ranks, within};
use crate::python::cluster::Work;
use crate::table::{facts, share};
use crate::terminal;

#[derive(Args)]
pub(super) struct Distill {
    #[command(flatten)]
    config: NamedConfig,
    /// Attempt only so many tasks, once, and report the yield and the projected cost
    #[arg(long, value_name = "TASKS", num_args = 0..=1, default_missing_value = "20", value_parser = within(1, 1 << 30))]
    pilot: Option<usize>,
    /// Collect this checkpoint's own solutions: base, sft, rl, best or a folder. It samples as in eval
    #[arg(long, conflicts_with = "pilot")]
    checkpoint: Option<String>,
    /// Print the yield as JSON
    #[arg(long)]
    json: bool,
}

impl Distill {
    pub(super) fn run(&self) -> Result<()> {
        let show = |tally| if self.json { terminal::print_json(&tally) } else { Ok(()) };
        if let Some(name) = &self.checkpoint {
            let config = for_checkpoints(self.config.load()?, [name])?;
            return on_ranks(config, Work::Eval, |job| show(arc_jobs::distill(job, Some(name))?));
        }
        let job = self.config.job()?;
        let Some(count) = self.pilot else { return show(arc_jobs::distill(&job, None)?) };
        let pilot = arc_jobs::distill_pilot(&job, count)?;
        if self.json {
            return terminal::print_json(&pilot);
        }
        let DistillPilot { found, usage, cost, tasks, projected_traces: traces, .. } = &pilot;
        let (once, most) = (pilot.projected_cost, pilot.projected_most_cost);
        terminal::print(&facts(&[
            ("confirmed", share(found.confirmed(), found.episodes)),
            ("unfinished", share(found.unfinished, found.episodes)),
            ("tokens", format!("{} read, {} written", usage.input_tokens, usage.output_tokens)),
            ("cost", format!("{cost:.2}")),
            (
                "one attempt each",
                format!("{traces:.0} traces from {tasks} tasks, costing {once:.2}"),
            ),
            ("all attempts", format!("at most about {most:.2}")),
        ]))
    }
}
