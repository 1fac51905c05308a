//! One episode's use of the sampling servers. An episode stays on one server, whose KV cache holds
//! the episode's context, and moves to another server only if its own is down.

use anyhow::Result;

use crate::episode_seed;
use crate::retry::{RetryPolicy, Setback};
use crate::servers::api::Sampled;
use crate::servers::pool::{Pool, REQUEST_RETRIES, RETRY_WAIT, Slot};
use crate::servers::version::Version;

/// The policy adds no wait, because a failed attempt waits before it checks on its server.
const TURN_RETRIES: RetryPolicy = RetryPolicy::immediate().max_retries(REQUEST_RETRIES);

pub(super) struct ServerSession<'a> {
    pool: &'a Pool<'a>,
    /// `None` before the first turn, and after the episode's server has gone down.
    slot: Option<Slot<'a>>,
    seed: u64,
}

impl<'a> ServerSession<'a> {
    pub(super) fn new(pool: &'a Pool<'a>, seed: u64) -> Self {
        Self { pool, slot: None, seed }
    }

    /// Only failures on a server that is up count as retries. During an outage the turn keeps
    /// trying, until the pool gives up on all servers.
    pub(super) fn sample_turn(
        &mut self,
        version: &Version,
        prompt_ids: &[u32],
        max_tokens: usize,
    ) -> Result<Sampled> {
        let pool = self.pool;
        TURN_RETRIES.run(&pool.cancellation, || {
            let server = self.slot.get_or_insert_with(|| pool.take_slot()).server;
            let error = match version.complete(server, prompt_ids, max_tokens, self.seed) {
                Ok(sampled) => {
                    pool.mark_up(server);
                    return Ok(sampled);
                }
                Err(error) => error,
            };

            // The server may be down, or may have restarted and lost the adapter.
            pool.cancellation.sleep(RETRY_WAIT)?;
            if version.load_if_up(server)? {
                return Err(Setback::Transient(error));
            }
            // The next attempt takes a new slot, on a server that is up if any such has room.
            self.slot = None;
            Err(Setback::Immediate)
        })
    }

    /// Takes a new seed, because the random draws that led to a context must not be reused in it.
    pub(super) fn next_segment(&mut self) {
        self.seed = episode_seed("segment", &[self.seed]);
    }
}
