//! `arc-train play`

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use arc_data::files::printable;
use arc_envs::EnvTask;
use arc_envs::games::{GAME_KEY, GameResult, GameTask, SIDE, Step, games_of};
use arc_jobs::{Audience, Baseline, Happening, Scorecard, WorkKind};
use arc_runfolder::Progress;
use arc_settings::Config;
use clap::Args;
use parking_lot::Mutex;

use super::config_args::{RequiredConfig, adopt_from_checkpoints};
use super::job_setup::{playing_job, run_on_ranks};
use super::parsers::within;
use crate::figures::percent;
use crate::python::host;
use crate::table::table;
use crate::transcript::Transcript;
use crate::{grids, progress, terminal};

const FRAME_DURATION: Duration = Duration::from_millis(60);
/// The terminal lines of one frame: one for every two rows of pixels, and one for the caption.
const FRAME_LINES: usize = SIDE / 2 + 1;

#[derive(Args)]
pub(super) struct PlayArgs {
    #[command(flatten)]
    config: RequiredConfig,
    /// A folder of games, or the folder of one game [default: the games in `eval.tasks`]
    #[arg(long, value_name = "DIR")]
    games: Option<String>,
    /// Who plays: explorer or random, which need no model, or any checkpoint that `eval` accepts
    #[arg(long, value_name = "NAME", default_value = "explorer")]
    player: String,
    /// The maximum number of actions in one game [default: `games.max_actions`]
    #[arg(long, value_name = "N", value_parser = within(1, 1_000_000))]
    max_actions: Option<usize>,
    /// Play one game at a time, and show each action and the model's thinking. Nothing is stored
    #[arg(long, conflicts_with = "json")]
    watch: bool,
    /// Print one line of JSON for each game, and a last line with the totals
    #[arg(long)]
    json: bool,
}

impl PlayArgs {
    pub(super) fn run(&self) -> Result<()> {
        let mut config = self.config.load()?.with_games(self.games.as_deref())?;
        if let Some(max_actions) = self.max_actions {
            config.games.max_actions = max_actions;
        }

        if let Some(baseline) = Baseline::named(&self.player) {
            return self.print(&self.play_baseline(baseline, &config)?);
        }
        if self.watch {
            return self.print(&watch_model(config, &self.player)?);
        }

        // A mistake in the list of games should be reported before the model is downloaded.
        config.eval_games()?;
        let config = adopt_from_checkpoints(config, [&self.player])?;
        run_on_ranks(config, WorkKind::Eval, |job| {
            self.print(&arc_jobs::play_games(job, &self.player)?)
        })
    }

    fn play_baseline(&self, baseline: Baseline, config: &Config) -> Result<Vec<GameResult>> {
        let python = host::python_executable()?;
        if !self.watch {
            return baseline.play(config, &python, &progress::on_stderr(&config.run.dir), None);
        }

        let watcher = |step: &Step, so_far: &GameResult| show_step(step, so_far, Frames::InPlace);
        let no_progress = Progress::new(drop);
        baseline.play(config, &python, &no_progress, Some(&watcher))
    }

    fn print(&self, results: &[GameResult]) -> Result<()> {
        for GameResult { game, error, baseline_actions, .. } in results {
            if let Some(error) = error {
                terminal::warn(&format!("{game}: {error}"));
            } else if baseline_actions.is_empty() {
                terminal::warn(&format!("{game}: it has no `baseline_actions`, and so scores 0"));
            }
        }

        let scorecard = Scorecard::of(results);
        if self.json {
            results.iter().try_for_each(terminal::print_json)?;
            return terminal::print_json(&scorecard);
        }
        terminal::print(&draw_scores(results, &scorecard))
    }
}

fn draw_scores(results: &[GameResult], scorecard: &Scorecard) -> String {
    let mut rows = Vec::new();
    for result in results {
        rows.push(vec![
            result.game.clone(),
            format!("{}/{}", result.levels_completed, result.levels),
            result.actions.to_string(),
            percent(result.score),
        ]);
    }

    let total_actions: usize = results.iter().map(|result| result.actions).sum();
    rows.push(vec![
        "all".to_owned(),
        format!("{}/{}", scorecard.levels_completed, scorecard.levels),
        total_actions.to_string(),
        percent(scorecard.score),
    ]);
    table(&["game", "levels", "actions", "score"], 1, &rows)
}

/// Has `checkpoint` play the games one after another, and shows its turns between the frames.
fn watch_model(config: Config, checkpoint: &str) -> Result<Vec<GameResult>> {
    let mut tasks = Vec::new();
    for source in &config.eval.tasks {
        for game in games_of(source)? {
            tasks.push(EnvTask::new(source.env.clone(), GameTask::from(game)));
        }
    }
    let job = playing_job(config, Some(checkpoint))?;

    let transcript = Mutex::new(Transcript::default());
    let listener = |happening: Happening| terminal::print(&transcript.lock().draw(happening));
    let watcher = |step: &Step, so_far: &GameResult| {
        terminal::print(transcript.lock().end_line())?;
        show_step(step, so_far, Frames::Scrolling)
    };
    let audience = Audience { listener: &listener, watcher: Some(&watcher) };

    let mut results = Vec::new();
    for task in tasks {
        let episode = arc_jobs::solve(&job, &task, Vec::new(), Some(checkpoint), audience)?;
        terminal::print(transcript.lock().end_line())?;
        results.push(serde_json::from_value(episode.outcome.info[GAME_KEY].clone())?);
    }
    Ok(results)
}

/// Where a game's next frame is drawn.
#[derive(Clone, Copy, PartialEq)]
enum Frames {
    /// Over the previous frame.
    InPlace,
    /// Below whatever was printed last.
    Scrolling,
}

/// Shows the board with a caption. If stdout is not a terminal, only the caption is printed.
fn show_step(step: &Step, so_far: &GameResult, frames: Frames) -> Result<()> {
    let GameResult { game, levels, levels_completed, actions, .. } = so_far;
    let game = printable(game).replace('\n', " ");
    let action = match step.action {
        Some(action) => format!("action {actions}: {action}"),
        None => "start".to_owned(),
    };
    let caption = format!("{game:.24}, {levels_completed} of {levels} levels, {action}");
    if !std::io::stdout().is_terminal() {
        return terminal::print(&(caption + "\n"));
    }

    let replaces_previous = frames == Frames::InPlace && step.action.is_some();
    let cursor_up = if replaces_previous { format!("\x1b[{FRAME_LINES}F") } else { String::new() };
    let board = grids::board(&step.observation.frame);
    terminal::print(&format!("{cursor_up}{board}{caption:SIDE$}\n"))?;

    std::thread::sleep(FRAME_DURATION);
    Ok(())
}
