//! `arc-train eval`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use arc_jobs::{Evaluation, Job, SetScores, WorkKind};
use arc_settings::Strategy;
use clap::Args;

use super::config_args::{ConfigOrLatest, adopt_from_checkpoints};
use super::eval_tables;
use super::job_setup::run_on_ranks;
use super::parsers::strategy_name;
use crate::terminal;

#[derive(Args)]
pub(super) struct EvalArgs {
    #[command(flatten)]
    config: ConfigOrLatest,
    /// The checkpoint to score: base, sft, rl, best, a step such as rl/step-000010, an adapter's
    /// folder, or teacher (repeatable) [default: each of base, sft and rl that exists]
    #[arg(long, value_name = "NAME")]
    checkpoint: Vec<String>,
    /// Compare each checkpoint with another run's stored evaluation of the same tasks. Name that
    /// run's folder, or one of the folders in its eval/
    #[arg(long, value_name = "DIR", conflicts_with = "watch")]
    versus: Option<PathBuf>,
    /// Also score this strategy for dividing episodes among puzzles, and show the tokens that it
    /// spends (repeatable) [default: eval.strategies]
    #[arg(long, value_parser = strategy_name())]
    strategy: Vec<Strategy>,
    /// Follow a run that is training, and score each new checkpoint until RL has finished
    #[arg(long)]
    watch: bool,
    /// Stop watching when no new checkpoint has appeared for this many seconds
    #[arg(long, value_name = "SECONDS", requires = "watch")]
    stop_when_idle: Option<u32>,
    /// Print one line of JSON for each checkpoint
    #[arg(long)]
    json: bool,
}

impl EvalArgs {
    pub(super) fn run(&self) -> Result<()> {
        let mut config = adopt_from_checkpoints(self.config.load()?, &self.checkpoint)?;
        if !self.strategy.is_empty() {
            config.eval.strategies.clone_from(&self.strategy);
        }

        let workload = if self.watch { WorkKind::Watch } else { WorkKind::Eval };
        run_on_ranks(config, workload, |job| {
            if self.watch { self.watch_run(job) } else { self.evaluate(job) }
        })
    }

    /// Prints each checkpoint's result as soon as it is known.
    fn watch_run(&self, job: &Job) -> Result<()> {
        let patience = self.stop_when_idle.map(|seconds| Duration::from_secs(seconds.into()));
        arc_jobs::watch(job, &self.checkpoint, patience, |result: Evaluation| {
            warn_of_caveats(&result);
            if self.json {
                return terminal::print_json(&result);
            }
            terminal::print(&(eval_tables::draw(&[result]) + "\n"))
        })
    }

    /// Prints JSON as the results come, or else tables of all checkpoints at the end.
    fn evaluate(&self, job: &Job) -> Result<()> {
        let mut results = Vec::new();
        let on_result = |result: Evaluation| {
            warn_of_caveats(&result);
            if self.json {
                return terminal::print_json(&result);
            }
            results.push(result);
            Ok(())
        };
        let evaluated = arc_jobs::eval(job, &self.checkpoint, self.versus.as_deref(), on_result);

        // The results so far are shown even if a later checkpoint has failed or is incomplete.
        terminal::print(&eval_tables::draw(&results))?;
        evaluated
    }
}

/// Warns of whatever makes a score less trustworthy than it looks.
fn warn_of_caveats(result: &Evaluation) {
    for SetScores { label, scores, trained_on, strategies, .. } in &result.sets {
        let failed_in_strategies: usize = strategies.iter().map(|strategy| strategy.failed).sum();
        let failed = scores.failed + failed_in_strategies;

        let caveats = [
            (*trained_on, "tasks overlap the checkpoint's training tasks"),
            (scores.prompt_too_long, "episodes score 0, as their prompts leave no room to answer"),
            (failed, "episodes could not be played, so the score is incomplete"),
            (scores.without_answers, "tasks have no answers, and are only in submission.json"),
        ];
        for (count, caveat) in caveats {
            if count > 0 {
                terminal::warn(&format!("{} on {label}: {count} {caveat}", result.checkpoint));
            }
        }
    }
}
