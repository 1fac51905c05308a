//! Plays ARC-AGI-3's games with a player that needs no model.

use arc_runfolder::Progress;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use arc_data::files::AtomicFile;
use arc_envs::games::players::{Player, RandomPlayer, Router, play};
use arc_envs::games::{Engine, Game, GameResult, GameSpec, Watcher, outcome_of};
use arc_rollout::{episode_seed, in_parallel};
use arc_runfolder::PLAY;
use arc_settings::Config;
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Baseline {
    Explorer,
    Random,
}

/// The last line of `play --json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Scorecard {
    /// The official one: the mean over the games, from 0 to 1.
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
    pub fn named(name: &str) -> Option<Self> {
        [Self::Explorer, Self::Random].into_iter().find(|each| each.name() == name)
    }

    fn name(self) -> &'static str {
        if self == Self::Explorer { "explorer" } else { "random" }
    }

    /// Plays the games of `eval.tasks`, and stores their replays in place of its last ones. With a
    /// `watcher` it plays one at a time, and stores nothing. `python` runs arc-train.
    pub fn play(
        self,
        config: &Config,
        python: &Path,
        progress: &Progress,
        watcher: Option<Watcher>,
    ) -> Result<Vec<GameResult>> {
        let (games, settings) = (config.eval_games()?, &config.games);
        let engine = Engine::start(settings, config.sandbox.isolation, python)?;
        let path = config.run.dir.join(PLAY).join(self.name()).join("episodes.jsonl");
        let mut file = watcher.is_none().then(|| AtomicFile::create(&path)).transpose()?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let play_one = |index: usize| {
            let spec: &GameSpec = &games[index];
            let seed = episode_seed(&spec.id, &[config.run.seed]);
            let mut player: Box<dyn Player> = match self {
                Self::Explorer => Box::new(Router::new(seed, settings.predictor)),
                Self::Random => Box::new(RandomPlayer::new(seed)),
            };
            let mut game = Game::start(&engine, spec, settings.max_actions, watcher)?;
            play(&mut *player, &mut game)?;
            Ok((game.result().clone(), outcome_of(game, settings.reward)))
        };

        let mut results = Vec::from_iter(games.iter().map(GameResult::unplayed));
        let mut done = 0;
        progress.begin(format!("play {}", self.name()), 0, games.len() as u64);
        in_parallel(games.len(), watcher.map_or(cores, |_| 1), play_one, |index, played| {
            match played {
                Ok((result, outcome)) => {
                    let mut line = json!({"task_id": result.game, "messages": []});
                    outcome.add_to(&mut line);
                    file.iter_mut().try_for_each(|file| writeln!(file, "{line}"))?;
                    results[index] = result;
                }
                Err(error) => results[index].error = Some(format!("{error:#}")),
            }
            done += 1;
            progress.advance(done, format!("{} levels", Scorecard::of(&results).levels_completed));
            Ok(())
        })?;
        progress.end();
        file.map_or(Ok(()), AtomicFile::commit)?;
        Ok(results)
    }
}
