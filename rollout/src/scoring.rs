//! Rewards that are computed for a whole group of episodes at once.

use anyhow::{Result, anyhow};
use arc_masking::ChatFormat;

use crate::env::EnvBuilder;
use crate::retry::is_final;
use crate::trajectory::Trajectory;

/// Gives the unscored episodes of one group their rewards. If the reward functions fail, each episode
/// gets that error. The outer error ends the job.
pub(crate) fn score_group(
    task: &dyn EnvBuilder,
    episodes: Vec<Trajectory>,
    format: &ChatFormat,
) -> Result<Vec<Result<Trajectory>>> {
    let outcomes = match task.score(&Vec::from_iter(&episodes), format) {
        Ok(outcomes) => outcomes,
        Err(error) if is_final(&error) => return Err(error),
        Err(error) => episodes.iter().map(|_| Err(anyhow!("{error:#}"))).collect(),
    };
    assert_eq!(outcomes.len(), episodes.len(), "each episode has a result");

    let scored = episodes.into_iter().zip(outcomes);
    Ok(scored.map(|(episode, outcome)| Ok(Trajectory { outcome: outcome?, ..episode })).collect())
}
