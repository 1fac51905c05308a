//! `arc-train solve`

use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::{Catalog, Problem};
use arc_envs::EnvTask;
use arc_envs::puzzles::attempt_of;
use arc_jobs::{Audience, Happening};
use arc_rewards::Attempt;
use arc_rollout::{EpisodeRecord, Trajectory};
use clap::Args;
use parking_lot::Mutex;

use super::config_args::{ConfigOrLatest, Overrides};
use super::grade::attempt_facts;
use super::job_setup::playing_job;
use super::one_task::OneTask;
use crate::grids::{NamedGrid, side_by_side};
use crate::table::facts;
use crate::terminal;
use crate::transcript::Transcript;

#[derive(Args)]
pub(super) struct SolveArgs {
    #[command(flatten)]
    task: OneTask,
    /// The checkpoint that plays: base, sft, rl, best, a step such as rl/step-000010, an adapter's
    /// folder, or teacher [default: the last of base, sft and rl that exists]
    #[arg(long, value_name = "NAME")]
    checkpoint: Option<String>,
    /// The environment to play in: a name from the config's `[envs]`, or `puzzles` [default: the
    /// config's `[env]`]
    #[arg(long, value_name = "NAME")]
    env: Option<String>,
    /// The run's TOML config [default: the config of the run last trained from this directory]
    #[arg(long)]
    config: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Print only the finished episode, as a trace in JSON
    #[arg(long)]
    json: bool,
}

impl SolveArgs {
    pub(super) fn run(self) -> Result<()> {
        let config = ConfigOrLatest { config: self.config, overrides: self.overrides }.load()?;
        let kind = config.env_named(self.env.as_deref())?.kind();
        let task = EnvTask { env: self.env, task: self.task.load_of_kind(kind)? };
        let checkpoint = self.checkpoint.as_deref();
        let job = playing_job(config, checkpoint)?;

        let transcript = Mutex::new(Transcript::default());
        let listener = |happening: Happening| {
            let text = transcript.lock().draw(happening);
            if self.json { Ok(()) } else { terminal::print(&text) }
        };
        let audience = Audience { listener: &listener, watcher: None };
        let answer_files = Catalog::paths(&self.task.source);
        let episode = arc_jobs::solve(&job, &task, answer_files, checkpoint, audience)?;

        if self.json {
            return terminal::print_json(&EpisodeRecord::new(&episode, None));
        }
        terminal::print(&format!("\n\n{}", draw_outcome(&task, &episode)?))
    }
}

fn draw_outcome(task: &EnvTask, episode: &Trajectory) -> Result<String> {
    let outcome = &episode.outcome;
    let tokens: usize = episode.segments.iter().map(|segment| segment.tokens.len()).sum();
    let mut lines = vec![("tokens", tokens.to_string())];

    let mut predictions = String::new();
    if let Some(puzzle) = task.puzzle() {
        let attempt = attempt_of(episode)?;
        predictions = draw_predictions(&attempt, puzzle);
        lines.extend(attempt_facts(&attempt, outcome.reward));
    } else {
        let reward = outcome.reward.map_or("none".to_owned(), |reward| reward.to_string());
        lines.push(("reward", reward));
    }

    for (name, part) in &outcome.reward_parts {
        lines.push(("", format!("{name}: {part}")));
    }
    Ok(predictions + &facts(&lines))
}

/// Draws the prediction for each test input beside its answer. Either may be missing.
fn draw_predictions(attempt: &Attempt, task: &Problem) -> String {
    let mut text = String::new();
    for (i, prediction) in attempt.predictions.iter().enumerate() {
        let mut row = Vec::new();
        if let Some(grid) = prediction {
            row.push(NamedGrid { name: format!("prediction {i}"), grid });
        }
        if let Some(answers) = &task.answers {
            row.push(NamedGrid { name: format!("answer {i}"), grid: &answers[i] });
        }
        text += &side_by_side(&row);
    }
    text
}
