//! Plays ARC-AGI-3's games with a baseline player, which needs no model.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use arc_data::files::AtomicFile;
use arc_envs::games::players::{Player, RandomPlayer, Router, play};
use arc_envs::games::{Game, GameEngine, GameResult, Watcher, outcome_of};
use arc_rollout::{episode_seed, in_parallel};
use arc_runfolder::{PLAY, Progress};
use arc_settings::Config;
use serde::Serialize;
use serde_json::json;

/// A built-in player to compare a model with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Baseline {
    Explorer,
    Random,
}

/// The last line of `play --json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Scorecard {
    /// The official score: the mean over the games, from 0 to 1.
    pub score: f64,
    pub games: usize,
    pub levels: usize,
    pub levels_completed: usize,
}

impl Scorecard {
    pub fn of(results: &[GameResult]) -> Self {
        let total: f64 = results.iter().map(|result| result.score).sum();
        Self {
            score: total / results.len().max(1) as f64,
            games: results.len(),
            levels: results.iter().map(|result| result.levels).sum(),
            levels_completed: results.iter().map(|result| result.levels_completed).sum(),
        }
    }
}

impl Baseline {
    /// The baseline that the command line calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Explorer, Self::Random].into_iter().find(|baseline| baseline.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Explorer => "explorer",
            Self::Random => "random",
        }
    }

    /// Plays the games of `eval.tasks`, and stores their replays in place of this baseline's earlier
    /// replays. With a `watcher`, the games are played one at a time and nothing is stored. `python` is
    /// an interpreter that has arc-train installed.
    pub fn play(
        self,
        config: &Config,
        python: &Path,
        progress: &Progress,
        watcher: Option<Watcher>,
    ) -> Result<Vec<GameResult>> {
        let games = config.eval_games()?;
        let settings = &config.games;
        let engine = GameEngine::start(settings, config.sandbox.isolation, python)?;

        let path = config.run.dir.join(PLAY).join(self.name()).join("episodes.jsonl");
        let mut replays = if watcher.is_none() { Some(AtomicFile::create(&path)?) } else { None };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if watcher.is_none() { cores } else { 1 };

        let play_game = |index: usize| {
            let spec = &games[index];
            let seed = episode_seed(&spec.id, &[config.run.seed]);
            let mut player: Box<dyn Player> = match self {
                Self::Explorer => Box::new(Router::new(seed, settings.predictor)),
                Self::Random => Box::new(RandomPlayer::new(seed)),
            };
            let mut game = Game::start(&engine, spec, settings.max_actions, watcher)?;
            play(&mut *player, &mut game)?;
            Ok((game.result().clone(), outcome_of(game, settings.reward)))
        };

        let mut results: Vec<_> = games.iter().map(GameResult::unplayed).collect();
        let mut done = 0;
        progress.begin(format!("play {}", self.name()), 0, games.len() as u64);
        in_parallel(games.len(), threads, play_game, |index, played| {
            match played {
                Ok((result, outcome)) => {
                    if let Some(file) = &mut replays {
                        let mut line = json!({"task_id": result.game, "messages": []});
                        outcome.add_to(&mut line);
                        writeln!(file, "{line}")?;
                    }
                    results[index] = result;
                }
                Err(error) => results[index].error = Some(format!("{error:#}")),
            }
            done += 1;
            progress.advance(done, format!("{} levels", Scorecard::of(&results).levels_completed));
            Ok(())
        })?;
        progress.end();

        if let Some(file) = replays {
            file.commit()?;
        }
        Ok(results)
    }
}
