//! Holds episodes back until their group is whole, for rewards that compare a group's episodes.

use crate::retry::is_final;
use std::collections::HashMap;

use anyhow::{Result, anyhow};
use arc_data::files::Fingerprint;
use arc_masking::ChatFormat;
use parking_lot::Mutex;

use crate::env::{EnvBuilder, EpisodeSpec};
use crate::trajectory::Trajectory;

/// The episodes of a batch. Those with the same task and group seed are a group.
pub struct Gathering<'a> {
    pub(crate) specs: &'a [EpisodeSpec<'a>],
    /// The key of each one's group.
    keys: Vec<u64>,
    groups: Mutex<HashMap<u64, Group>>,
}

#[derive(Default)]
struct Group {
    unplayed: usize,
    /// Those that await their reward, each with its index in the batch.
    waiting: Vec<(usize, Trajectory)>,
}

impl<'a> Gathering<'a> {
    pub fn new(specs: &'a [EpisodeSpec<'a>]) -> Self {
        let mut groups = HashMap::<_, Group>::new();
        let keys: Vec<u64> = specs.iter().map(key_of).collect();
        keys.iter().for_each(|key| groups.entry(*key).or_default().unplayed += 1);
        Self { specs, keys, groups: Mutex::new(groups) }
    }

    /// Takes an episode that has been played, and returns those that are now done.
    pub(crate) fn add(
        &self,
        index: usize,
        played: Result<Trajectory>,
        format: &ChatFormat,
    ) -> Vec<(usize, Result<Trajectory>)> {
        let spec = &self.specs[index];
        let mut done = Vec::new();
        let mut groups = self.groups.lock();
        let group = groups.entry(self.keys[index]).or_default();
        group.unplayed -= 1;
        match played {
            Ok(episode) if episode.outcome.unscored.is_some() => {
                group.waiting.push((index, episode));
            }
            played => done.push((index, played)),
        }
        if group.unplayed > 0 {
            return done;
        }
        let mut waiting = std::mem::take(&mut group.waiting);
        drop(groups);
        waiting.sort_by_key(|(index, _)| *index);
        let (indices, episodes): (Vec<_>, _) = waiting.into_iter().unzip();
        done.extend(indices.into_iter().zip(score_group(spec.task, episodes, format)));
        done
    }
}

/// Two tasks of an evaluation may have one id, and so one seed.
fn key_of(spec: &EpisodeSpec) -> u64 {
    let content = spec.task.to_json().to_string();
    Fingerprint::default().add(spec.start.group_seed.to_le_bytes()).add(content).number()
}

/// Gives a group's episodes their rewards, if they lack them. A failure costs all that do.
pub fn score_group(
    task: &dyn EnvBuilder,
    episodes: Vec<Trajectory>,
    format: &ChatFormat,
) -> Vec<Result<Trajectory>> {
    let unscored: Vec<_> = episodes.iter().filter(|it| it.outcome.unscored.is_some()).collect();
    if unscored.is_empty() {
        return episodes.into_iter().map(Ok).collect();
    }
    let mut outcomes = match task.score(&unscored, format) {
        Ok(outcomes) => outcomes.into_iter(),
        Err(error) if is_final(&error) => return vec![Err(error)],
        Err(error) => {
            Vec::from_iter(unscored.iter().map(|_| Err(anyhow!("{error:#}")))).into_iter()
        }
    };
    let scored = |episode: Trajectory| {
        if episode.outcome.unscored.is_none() {
            return Ok(episode);
        }
        Ok(Trajectory { outcome: outcomes.next().expect("each episode has a result")?, ..episode })
    };
    episodes.into_iter().map(scored).collect()
}
