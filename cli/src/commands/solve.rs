use std::fmt::Write;
use std::path::PathBuf;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use arc_envs::{Content, EnvTask};
use arc_files::printable;
use arc_jobs::Happening;
use arc_puzzles::Catalog;
use arc_rollout::{Trajectory, attempt_of};
use arc_traces::Message;
use clap::Args;
use parking_lot::Mutex;

use super::grade::verdict;
use super::one_task::OneTask;
use super::options::{AnyConfig, Settings, job};
use crate::grids::side_by_side;
use crate::table::facts;
use crate::terminal;

#[derive(Args)]
pub(super) struct Solve {
    #[command(flatten)]
    task: OneTask,
    /// base, sft, rl, a step such as rl/step-000010, an adapter's folder, or teacher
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
        let content = match config.env_named(self.env.as_deref())?.has_puzzles() {
            true => Content::Puzzle(self.task.load()?),
            false => Content::Row(self.task.load_row()?),
        };
        let (task, job) = (EnvTask::new(self.env, content), job(config)?);
        let (hidden, checkpoint) = (Catalog::paths(&self.task.source), self.checkpoint.as_deref());
        let margin = Mutex::new(Margin::default());
        let episode = job.solve_task(&task, hidden, checkpoint, &|happening| {
            let text = margin.lock().draw(happening);
            if self.json { Ok(()) } else { terminal::print(&text) }
        })?;
        if self.json {
            return terminal::print_json(&episode.to_record());
        }
        terminal::print(&format!("\n\n{}", outcome(&task, &episode)?))
    }
}

/// Starts every line with its speaker's name, so that no text can pass for another's.
#[derive(Default)]
struct Margin {
    /// Who has begun the present line.
    speaker: Option<&'static str>,
}

impl Margin {
    fn draw(&mut self, happening: Happening) -> String {
        let (speaker, style, text) = match happening {
            Happening::Writes(text) => ("model", Style::new().bold(), text),
            Happening::Reads(Message::Tool(result)) => {
                ("tool", AnsiColor::Yellow.on_default(), &result.content[..])
            }
            Happening::Reads(Message::User(text) | Message::System(text)) => {
                ("user", Style::new().dimmed(), &text[..])
            }
            Happening::Reads(Message::Assistant(_)) => return String::new(),
        };
        let mut drawn = String::new();
        if self.speaker.take_if(|last| *last != speaker || speaker != "model").is_some() {
            drawn.push('\n');
        }
        for line in printable(text).split_inclusive('\n') {
            if self.speaker.replace(speaker).is_none() {
                let _ = write!(drawn, "{speaker:>5} │ ");
            }
            let _ = write!(drawn, "{style}{line}{style:#}");
            self.speaker.take_if(|_| line.ends_with('\n'));
        }
        drawn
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
