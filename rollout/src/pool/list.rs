//! The simplest queue: a list of episodes that is known in advance.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use arc_data::files::Fingerprint;
use parking_lot::Mutex;

use super::queue::{EpisodeQueue, RewardGroup, Ticket};
use crate::env::EpisodeSpec;
use crate::trajectory::Trajectory;

/// Is given each episode with its index in the list, or `None` for an episode that failed.
type OnEpisode<'a> = Box<dyn FnMut(usize, Option<Trajectory>) -> Result<()> + Send + 'a>;

/// Hands out its episodes in order. Those with the same task and the same group seed are a group.
pub struct EpisodeList<'a> {
    specs: &'a [EpisodeSpec<'a>],
    groups: Vec<RewardGroup>,
    next_index: AtomicUsize,
    /// `None` once it has returned an error.
    on_episode: Mutex<Option<OnEpisode<'a>>>,
}

struct ListTicket<'l, 'a> {
    list: &'l EpisodeList<'a>,
    index: usize,
}

impl<'a> EpisodeList<'a> {
    /// `on_episode` is called on one thread at a time, in the order in which the episodes finish.
    pub fn new(
        specs: &'a [EpisodeSpec<'a>],
        on_episode: impl FnMut(usize, Option<Trajectory>) -> Result<()> + Send + 'a,
    ) -> Self {
        let keys: Vec<_> = specs.iter().map(group_key).collect();
        let mut sizes = HashMap::<_, usize>::new();
        for key in &keys {
            *sizes.entry(key).or_default() += 1;
        }
        let group = |(position, key)| RewardGroup { key, size: sizes[&key], position };

        Self {
            specs,
            groups: keys.iter().copied().enumerate().map(group).collect(),
            next_index: AtomicUsize::new(0),
            on_episode: Mutex::new(Some(Box::new(on_episode))),
        }
    }
}

/// The seed alone would not do: two tasks of an evaluation may have one id, and so one seed.
fn group_key(spec: &EpisodeSpec) -> (u64, u64) {
    let content = Fingerprint::default().add(spec.task.to_json().to_string()).number();
    (spec.start.group_seed, content)
}

impl EpisodeQueue for EpisodeList<'_> {
    fn next(&self) -> Result<Option<Box<dyn Ticket + '_>>> {
        let index = self.next_index.fetch_add(1, Ordering::Relaxed);
        if index >= self.specs.len() {
            return Ok(None);
        }
        Ok(Some(Box::new(ListTicket { list: self, index })))
    }

    fn total(&self) -> Option<usize> {
        Some(self.specs.len())
    }
}

impl Ticket for ListTicket<'_, '_> {
    fn spec(&self) -> EpisodeSpec<'_> {
        self.list.specs[self.index]
    }

    fn group(&self) -> Option<RewardGroup> {
        Some(self.list.groups[self.index])
    }

    fn finish(self: Box<Self>, episode: Option<Trajectory>) -> Result<()> {
        let mut on_episode = self.list.on_episode.lock();
        let Some(take) = on_episode.as_mut() else { return Ok(()) };
        let result = take(self.index, episode);
        if result.is_err() {
            *on_episode = None;
        }
        result
    }
}
