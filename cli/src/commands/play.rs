use arc_runfolder::Progress;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use arc_data::files::printable;
use arc_envs::EnvTask;
use arc_envs::games::{GAME_KEY, GameResult, GameTask, SIDE, Step, games_of};
use arc_jobs::{Audience, Baseline, Happening, Scorecard};
use arc_settings::Config;
use clap::Args;
use parking_lot::Mutex;

use super::options::{NamedConfig, for_checkpoints, on_ranks, playing_job, within};
use crate::margin::Margin;
use crate::python::cluster::Work;
use crate::python::host;
use crate::table::{percent, table};
use crate::{grids, progress, terminal};

const BETWEEN_FRAMES: Duration = Duration::from_millis(60);

#[derive(Args)]
pub(super) struct Play {
    #[command(flatten)]
    config: NamedConfig,
    /// The folder that holds the games, or one game's [default: the games of `eval.tasks`]
    #[arg(long, value_name = "DIR")]
    games: Option<String>,
    /// explorer or random, which need no model, or a checkpoint as for eval
    #[arg(long, value_name = "NAME", default_value = "explorer")]
    player: String,
    /// The most actions in one game [default: `games.max_actions`]
    #[arg(long, value_name = "N", value_parser = within(1, 1_000_000))]
    max_actions: Option<usize>,
    /// Play one game at a time, show each action and a model's thinking, and store nothing
    #[arg(long, conflicts_with = "json")]
    watch: bool,
    /// Print a line of JSON for each game, and last one for all
    #[arg(long)]
    json: bool,
}

impl Play {
    pub(super) fn run(&self) -> Result<()> {
        let mut config = self.config.load()?.with_games(self.games.as_deref())?;
        config.games.max_actions = self.max_actions.unwrap_or(config.games.max_actions);
        let results = match (Baseline::named(&self.player), self.watch) {
            (Some(baseline), false) => {
                let progress = progress::on_stderr(&config.run.dir);
                baseline.play(&config, &host::python()?, &progress, None)?
            }
            (Some(baseline), true) => {
                let watcher = |step: &Step, so_far: &GameResult| show(step, so_far, true);
                baseline.play(&config, &host::python()?, &Progress::new(drop), Some(&watcher))?
            }
            (None, true) => watch_model(config, &self.player)?,
            (None, false) => {
                // Before the model is fetched.
                config.eval_games()?;
                let config = for_checkpoints(config, [&self.player])?;
                return on_ranks(config, Work::Eval, |job| {
                    self.print(&arc_jobs::play_games(job, &self.player)?)
                });
            }
        };
        self.print(&results)
    }

    fn print(&self, results: &[GameResult]) -> Result<()> {
        for GameResult { game, error, baseline_actions, .. } in results {
            let no_baseline = "it has no `baseline_actions`, and so scores 0";
            let doubt = error.as_deref().or(baseline_actions.is_empty().then_some(no_baseline));
            doubt.into_iter().for_each(|doubt| terminal::warn(&format!("{game}: {doubt}")));
        }
        let all = Scorecard::of(results);
        if self.json {
            results.iter().try_for_each(terminal::print_json)?;
            return terminal::print_json(&all);
        }
        let row = |name: &str, completed: usize, levels: usize, actions: usize, score: f64| {
            vec![
                name.to_owned(),
                format!("{completed}/{levels}"),
                actions.to_string(),
                percent(score),
            ]
        };
        let rows =
            results.iter().map(|r| row(&r.game, r.levels_completed, r.levels, r.actions, r.score));
        let actions = results.iter().map(|result| result.actions).sum();
        let total = row("all", all.levels_completed, all.levels, actions, all.score);
        let rows = Vec::from_iter(rows.chain([total]));
        terminal::print(&table(&["game", "levels", "actions", "score"], 1, &rows))
    }
}

fn watch_model(config: Config, checkpoint: &str) -> Result<Vec<GameResult>> {
    let mut games = Vec::new();
    for source in &config.eval.tasks {
        games.extend(games_of(source)?.into_iter().map(|game| (source.env.clone(), game)));
    }
    let job = playing_job(config, Some(checkpoint))?;
    let margin = Mutex::new(Margin::default());
    let mut results = Vec::new();
    let listener = |happening: Happening| terminal::print(&margin.lock().draw(happening));
    let watcher = |step: &Step, so_far: &GameResult| {
        terminal::print(margin.lock().close())?;
        show(step, so_far, false)
    };
    let audience = Audience { listener: &listener, watcher: Some(&watcher) };
    for (env, game) in games {
        let task = EnvTask::new(env, GameTask::from(game));
        let episode = arc_jobs::solve(&job, &task, Vec::new(), Some(checkpoint), audience)?;
        terminal::print(margin.lock().close())?;
        results.push(serde_json::from_value(episode.outcome.info[GAME_KEY].clone())?);
    }
    Ok(results)
}

/// Off a terminal there is only the caption. With `redraws`, a board takes the place of the last.
fn show(step: &Step, so_far: &GameResult, redraws: bool) -> Result<()> {
    let GameResult { game, levels, levels_completed, actions, .. } = so_far;
    let action =
        step.action.map_or("start".to_owned(), |action| format!("action {actions}: {action}"));
    let game = printable(game).replace('\n', " ");
    let caption = format!("{game:.24}, {levels_completed} of {levels} levels, {action}");
    if !std::io::stdout().is_terminal() {
        return terminal::print(&(caption + "\n"));
    }
    let back = match redraws && step.action.is_some() {
        true => format!("\x1b[{}F", SIDE / 2 + 1),
        false => String::new(),
    };
    terminal::print(&format!("{back}{}{caption:SIDE$}\n", grids::board(&step.observation.frame)))?;
    std::thread::sleep(BETWEEN_FRAMES);
    Ok(())
}
