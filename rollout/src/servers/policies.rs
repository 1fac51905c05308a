//! The servers as a policy: with one version of the adapter, or with whichever is the latest.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::servers::api::Sampled;
use crate::servers::pool::{Pool, Session, Version};
use crate::{Agent, EpisodeStart, Policy, Reply, Segment, Versions};

impl Policy for Version<'_> {
    fn concurrency(&self) -> usize {
        self.pool.concurrency()
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(Pinned { version: self, session: self.pool.session(episode.seed) }))
    }
}

struct Pinned<'a> {
    version: &'a Version<'a>,
    session: Session<'a>,
}

impl Agent for Pinned<'_> {
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let Sampled { ids, logprobs } =
            self.session.turn(self.version, segment.tokens.ids(), max_tokens)?;
        Ok(Reply::Sampled { ids, logprobs })
    }

    fn next_segment(&mut self) {
        self.session.next_segment();
    }
}

/// Samples each turn with the version that was set last before the turn began.
pub struct Latest<'a> {
    pool: Pool<'a>,
    version: Mutex<Option<(u64, Arc<Version<'a>>)>>,
}

impl<'a> Latest<'a> {
    pub fn new(pool: Pool<'a>) -> Self {
        Self { pool, version: Mutex::default() }
    }

    pub fn set(&self, number: u64, version: Arc<Version<'a>>) {
        // Unloading the earlier one takes a request, which no turn should wait for.
        let earlier = self.version.lock().replace((number, version));
        drop(earlier);
    }
}

impl Policy for Latest<'_> {
    fn concurrency(&self) -> usize {
        self.pool.concurrency()
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        let (session, versions) = (self.pool.session(episode.seed), Versions::default());
        Ok(Box::new(Following { latest: self, session, versions }))
    }
}

struct Following<'a, 'pool> {
    latest: &'a Latest<'pool>,
    session: Session<'a>,
    versions: Versions,
}

impl Agent for Following<'_, '_> {
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let (number, version) = self.latest.version.lock().clone().context("no version is set")?;
        let Sampled { ids, logprobs } =
            self.session.turn(&version, segment.tokens.ids(), max_tokens)?;
        self.versions.push(number, ids.len());
        Ok(Reply::Sampled { ids, logprobs })
    }

    fn next_segment(&mut self) {
        self.session.next_segment();
    }

    fn versions(&self) -> Versions {
        self.versions.clone()
    }
}
