//! One episode's use of the sampling servers. An episode stays on one server, whose KV cache holds
//! the episode's context, and moves to another server only if its own is down.

use anyhow::Result;

use crate::admission::Seat;
use crate::episode_seed;
use crate::policy::EpisodeStart;
use crate::retry::{RetryPolicy, Setback};
use crate::servers::api::Sampled;
use crate::servers::pool::{Pool, REQUEST_RETRIES, RETRY_WAIT};
use crate::servers::version::Version;

/// The policy adds no wait, because a failed attempt waits before it checks on its server.
const TURN_RETRIES: RetryPolicy = RetryPolicy::immediate().max_retries(REQUEST_RETRIES);

pub(super) struct ServerSession<'a> {
    pool: &'a Pool<'a>,
    /// `None` after the episode's server has gone down.
    seat: Option<Seat>,
    seed: u64,
}

impl<'a> ServerSession<'a> {
    /// Waits until a server has room for the episode.
    pub(super) fn start(pool: &'a Pool<'a>, episode: EpisodeStart) -> Result<Self> {
        let seat = pool.admission.admit(episode.group, &pool.cancellation)?;
        Ok(Self { pool, seat: Some(seat), seed: episode.seed })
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
            let seat = match &mut self.seat {
                Some(seat) => seat,
                lost => {
                    let seat = pool.admission.admit(None, &pool.cancellation);
                    lost.insert(seat.map_err(anyhow::Error::from)?)
                }
            };
            let server = seat.sampler;
            seat.begin_turn(prompt_ids.len());
            let error = match version.complete(server, prompt_ids, max_tokens, self.seed) {
                Ok(sampled) => {
                    seat.end_turn(sampled.ids.len());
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
            // The next attempt takes a new seat, on a server that is up if any such has room.
            self.seat = None;
            Err(Setback::Immediate)
        })
    }

    /// Takes a new seed, because the random draws that led to a context must not be reused in it.
    pub(super) fn next_segment(&mut self) {
        self.seed = episode_seed("segment", &[self.seed]);
        if let Some(seat) = &self.seat {
            seat.end_context();
        }
    }
}
