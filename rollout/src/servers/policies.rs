//! The sampling servers as a [`Policy`]. A [`Version`] plays whole episodes with one version of the
//! adapter. [`Latest`] changes to the newest version between the turns of an episode.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::servers::api::Sampled;
use crate::servers::pool::Pool;
use crate::servers::session::ServerSession;
use crate::servers::version::Version;
use crate::{Agent, EpisodeStart, Policy, Reply, Segment, Versions};

impl Policy for Version<'_> {
    fn concurrency(&self) -> usize {
        self.pool.admission.slots()
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        let session = ServerSession::start(&self.pool, episode)?;
        Ok(Box::new(FixedVersionAgent { version: self, session }))
    }
}

struct FixedVersionAgent<'a> {
    version: &'a Version<'a>,
    session: ServerSession<'a>,
}

impl Agent for FixedVersionAgent<'_> {
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let Sampled { ids, logprobs } =
            self.session.sample_turn(self.version, segment.tokens.ids(), max_tokens)?;
        Ok(Reply::Sampled { ids, logprobs })
    }

    fn next_segment(&mut self) {
        self.session.next_segment();
    }
}

/// A policy that samples each turn with the version that was set last before the turn began.
pub struct Latest<'a> {
    pool: Pool<'a>,
    current: Mutex<Option<NumberedVersion<'a>>>,
}

#[derive(Clone)]
struct NumberedVersion<'a> {
    number: u64,
    version: Arc<Version<'a>>,
}

impl<'a> Latest<'a> {
    /// A version must be set before the first turn.
    pub fn new(pool: Pool<'a>) -> Self {
        Self { pool, current: Mutex::default() }
    }

    /// Samples all later turns with `version`, whose tokens are recorded under `number`.
    pub fn set(&self, number: u64, version: Arc<Version<'a>>) {
        let previous = self.current.lock().replace(NumberedVersion { number, version });
        // Dropping a version sends requests to unload it. The lock is free by then, so that no turn
        // waits for these requests.
        drop(previous);
    }
}

impl Policy for Latest<'_> {
    fn concurrency(&self) -> usize {
        self.pool.admission.slots()
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        Ok(Box::new(LatestVersionAgent {
            latest: self,
            session: ServerSession::start(&self.pool, episode)?,
            versions: Versions::default(),
        }))
    }
}

struct LatestVersionAgent<'a, 'pool> {
    latest: &'a Latest<'pool>,
    session: ServerSession<'a>,
    /// Which version has sampled each of the episode's tokens.
    versions: Versions,
}

impl Agent for LatestVersionAgent<'_, '_> {
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let current = self.latest.current.lock().clone().context("no version is set")?;
        let Sampled { ids, logprobs } =
            self.session.sample_turn(&current.version, segment.tokens.ids(), max_tokens)?;
        self.versions.push(current.number, ids.len());
        Ok(Reply::Sampled { ids, logprobs })
    }

    fn next_segment(&mut self) {
        self.session.next_segment();
    }

    fn versions(&self) -> Versions {
        self.versions.clone()
    }
}
