use arc_jobs::{Audience, Happening};
use std::path::PathBuf;

use anyhow::Result;
use arc_data::puzzles::Catalog;
use arc_envs::EnvTask;
use arc_envs::puzzles::attempt_of;
use arc_rollout::{EpisodeRecord, Trajectory};
use clap::Args;
use parking_lot::Mutex;

use super::grade::verdict;
use super::one_task::OneTask;
use super::options::{AnyConfig, Settings, playing_job};
use crate::grids::side_by_side;
use crate::margin::Margin;
use crate::table::facts;
use crate::terminal;

#[derive(Args)]
pub(super) struct Solve {
    #[command(flatten)]
    task: OneTask,
    /// base, sft, rl, best, a step such as rl/step-000010, an adapter's folder, or teacher
    /// [default: the last of base, sft and rl that exists]
    #[arg(long, value_name = "NAME")]
    checkpoint: Option<String>,
    /// Play it in this one of the config's `[envs]`, or in `puzzles` [default: `[env]`]
    #[arg(long, value_name = "NAME")]
    env: Option<String>,
    /// The run's TOML file [default: that of the run last trained from this directory]
    #[arg(long)]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// Print only the finished episode, as a trace
    #[arg(long)]
    json: bool,
}

impl Solve {
    pub(super) fn run(self) -> Result<()> {
        let config = AnyConfig { config: self.config, settings: self.settings }.load()?;
        let kind = config.env_named(self.env.as_deref())?.kind();
        let task = EnvTask { env: self.env, task: self.task.load_of_kind(kind)? };
        let checkpoint = self.checkpoint.as_deref();
        let job = playing_job(config, checkpoint)?;
        let hidden = Catalog::paths(&self.task.source);
        let margin = Mutex::new(Margin::default());
        let listener = |happening: Happening| {
            let text = margin.lock().draw(happening);
            if self.json { Ok(()) } else { terminal::print(&text) }
        };
        let audience = Audience { listener: &listener, watcher: None };
        let episode = arc_jobs::solve(&job, &task, hidden, checkpoint, audience)?;
        if self.json {
            return terminal::print_json(&EpisodeRecord::new(&episode, None));
        }
        terminal::print(&format!("\n\n{}", outcome(&task, &episode)?))
    }
}

fn outcome(task: &EnvTask, episode: &Trajectory) -> Result<String> {
    let (outcome, mut text) = (&episode.outcome, String::new());
    let tokens: usize = episode.segments.iter().map(|segment| segment.tokens.len()).sum();
    let mut lines = vec![("tokens", tokens.to_string())];
    if let Some(task) = task.puzzle() {
        let attempt = attempt_of(episode)?;
        for (i, prediction) in attempt.predictions.iter().enumerate() {
            let predicted = prediction.iter().map(|grid| (format!("prediction {i}"), grid));
            let answer = task.answers.iter().map(|answers| (format!("answer {i}"), &answers[i]));
            text += &side_by_side(&predicted.chain(answer).collect::<Vec<_>>());
        }
        lines.extend(verdict(&attempt, outcome.reward));
    } else {
        lines.push((
            "reward",
            outcome.reward.map_or("none".to_owned(), |reward| reward.to_string()),
        ));
    }
    lines.extend(outcome.reward_parts.iter().map(|(name, part)| ("", format!("{name}: {part}"))));
    Ok(text + &facts(&lines))
}
