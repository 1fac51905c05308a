//! `play` with a model: one episode of each game, kept apart from the run's evaluations.

use anyhow::Result;
use arc_data::files::write_json;
use arc_envs::games::GameResult;
use arc_runfolder::{FORMAT_VERSION, PLAY, RESULT};
use serde_json::json;

use super::sets::eval_sets;
use crate::eval_sampler::EvalSampler;
use crate::journal::Journal;
use crate::setup::Setup;

pub(crate) fn play_games(setup: &Setup, name: &str) -> Result<Vec<GameResult>> {
    let (run, mut sets) = (setup.run_folder(), eval_sets(&setup.config, setup.datasets())?);
    sets.retain(|set| set.copy_of.is_none());
    let adapter = run.adapter_of(name)?;
    adapter.iter().try_for_each(|folder| run.open_adapter(folder).map(drop))?;
    let (folder, _lock) = run.lock_beside_results((PLAY, name), "playing")?;
    let mut sampler = EvalSampler::new(setup, sets.iter().flat_map(|set| &set.tasks))?;
    let mut journal = Journal::open(run, &folder, sampler.fingerprint(name, adapter.as_deref())?)?;
    let result =
        json!({"checkpoint": name, "player": journal.policy, "format_version": FORMAT_VERSION});
    write_json(&folder.join(RESULT), &result)?;
    sampler.play_missing(name, adapter.as_deref(), (&sets, 1), &mut journal)?;

    let mut results = Vec::new();
    for (task, key) in sets.iter().flat_map(|set| set.tasks.iter().zip(&set.keys)) {
        let Some(spec) = task.row().and_then(|row| row.game.as_deref()) else { continue };
        let played = journal.episodes.get(key, 0).and_then(|played| played.game.clone());
        results.push(played.unwrap_or_else(|| {
            let mut result = GameResult::unplayed(spec);
            result.error = Some("its episode failed, as the warning above says".to_owned());
            result
        }));
    }
    Ok(results)
}
