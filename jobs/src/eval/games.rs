//! The `play` command with a model as the player: one episode of each game.
//!
//! The episodes are played like an evaluation's, but are stored apart from the run's evaluations.

use anyhow::Result;
use arc_data::files::write_json;
use arc_envs::games::{GameResult, games_of};
use arc_runfolder::{FORMAT_VERSION, PLAY, RESULT};
use serde_json::json;

use super::sets::{EvalSet, eval_sets};
use crate::datasets::Datasets;
use crate::eval_sampler::EvalSampler;
use crate::job::Job;
use crate::journal::{Episodes, Journal};

/// Has a checkpoint, named as for `eval`, play each game of `eval.tasks` once. A second call plays
/// only the games that are missing.
pub fn play_games(job: &Job, checkpoint: &str) -> Result<Vec<GameResult>> {
    let run = job.run_folder();
    let name = run.resolve(checkpoint)?;
    run.logged("play", || play_missing_games(job, &name))
}

fn play_missing_games(job: &Job, name: &str) -> Result<Vec<GameResult>> {
    let run = job.run_folder();
    let mut sets = eval_sets(&job.config, Datasets::of(job))?;
    sets.retain(EvalSet::is_original);

    let adapter = run.adapter_of(name)?;
    if let Some(folder) = &adapter {
        // Refuses an adapter that is damaged, or that belongs to another model.
        run.open_adapter(folder)?;
    }

    let (folder, _lock) = run.lock_beside_results(PLAY, name, "playing")?;
    let mut sampler = EvalSampler::new(job, sets.iter().flat_map(|set| &set.tasks))?;
    let policy = sampler.fingerprint(name, adapter.as_deref())?;
    let mut journal = Journal::open(run, &folder, policy)?;
    let result =
        json!({"checkpoint": name, "player": journal.policy, "format_version": FORMAT_VERSION});
    write_json(&folder.join(RESULT), &result)?;

    sampler.play_missing(name, adapter.as_deref(), &sets, 1, &mut journal)?;
    game_results(job, &sets, &journal.episodes)
}

/// The result of each game. `sets` has one set for each entry of `eval.tasks`.
fn game_results(job: &Job, sets: &[EvalSet], episodes: &Episodes) -> Result<Vec<GameResult>> {
    let mut results = Vec::new();
    for (source, set) in job.config.tasks_of("eval").iter().zip(sets) {
        if !job.config.env_named(source.env.as_deref())?.has_games() {
            continue;
        }
        for (spec, key) in games_of(source)?.iter().zip(&set.keys) {
            let played = episodes.get(key, 0).and_then(|played| played.game.clone());
            results.push(played.unwrap_or_else(|| {
                let mut result = GameResult::unplayed(spec);
                result.error = Some("its episode failed, as the warning above says".to_owned());
                result
            }));
        }
    }
    Ok(results)
}
