//! `play` with a model: one episode of each game, kept apart from the run's evaluations.

use crate::datasets::Datasets;
use anyhow::Result;
use arc_data::files::write_json;
use arc_envs::games::GameResult;
use arc_runfolder::{FORMAT_VERSION, PLAY, RESULT};
use serde_json::json;

use super::sets::eval_sets;
use crate::eval_sampler::EvalSampler;
use crate::job::Job;
use crate::journal::Journal;

/// Has a checkpoint, named as for `eval`, play each game of `eval.tasks` once. Running it again plays
/// only the games that are missing.
pub fn play_games(job: &Job, checkpoint: &str) -> Result<Vec<GameResult>> {
    let run = job.run_folder();
    let name = run.resolve(checkpoint)?;
    run.logged("play", || play_missing_games(job, &name))
}

fn play_missing_games(job: &Job, name: &str) -> Result<Vec<GameResult>> {
    let run = job.run_folder();
    let mut sets = eval_sets(&job.config, Datasets::of(job))?;
    sets.retain(|set| set.copy_of.is_none());
    let adapter = run.adapter_of(name)?;
    adapter.iter().try_for_each(|folder| run.open_adapter(folder).map(drop))?;
    let (folder, _lock) = run.lock_beside_results((PLAY, name), "playing")?;
    let mut sampler = EvalSampler::new(job, sets.iter().flat_map(|set| &set.tasks))?;
    let mut journal = Journal::open(run, &folder, sampler.fingerprint(name, adapter.as_deref())?)?;
    let result =
        json!({"checkpoint": name, "player": journal.policy, "format_version": FORMAT_VERSION});
    write_json(&folder.join(RESULT), &result)?;
    sampler.play_missing(name, adapter.as_deref(), (&sets, 1), &mut journal)?;

    let mut results = Vec::new();
    let keys = sets.iter().flat_map(|set| &set.keys);
    for (spec, key) in job.config.eval_games()?.iter().zip(keys) {
        let played = journal.episodes.get(key, 0).and_then(|played| played.game.clone());
        results.push(played.unwrap_or_else(|| {
            let mut result = GameResult::unplayed(spec);
            result.error = Some("its episode failed, as the warning above says".to_owned());
            result
        }));
    }
    Ok(results)
}
