//! A pool of sampling servers. It tracks which servers are up and how busy they are, and gives each
//! episode a slot on one of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_data::files::failure;
use parking_lot::{Condvar, Mutex};

use crate::retry::{RetryPolicy, Setback};
use crate::servers::api::SamplingParams;
use crate::servers::http::HttpError;
use crate::servers::server::{Base, Server};
use crate::servers::settings::ServerSettings;
use crate::{CancellationToken, FatalError};

/// How often a request is repeated on a server that is up.
pub(super) const REQUEST_RETRIES: usize = 2;
/// The wait after a failed request.
pub(super) const RETRY_WAIT: Duration = Duration::from_millis(500);

/// The sampling servers of a job. A clone is another handle to the same servers.
#[derive(Clone)]
pub struct Pool<'a> {
    pub(super) servers: Arc<[Server]>,
    pub(super) settings: &'a ServerSettings,
    pub(super) stop_ids: Arc<[u32]>,
    pub(super) params: SamplingParams,
    pub(super) cancellation: CancellationToken,
    warn: &'a (dyn Fn(String) + Sync),
    /// The state of each server, in the order of `servers`.
    states: Arc<Mutex<Vec<ServerState>>>,
    slot_released: Arc<Condvar>,
}

#[derive(Clone, Default)]
struct ServerState {
    /// How many slots are taken.
    episodes: usize,
    down_since: Option<Instant>,
}

impl<'a> Pool<'a> {
    /// Makes no request yet. The token `stop_id` ends a turn. Outages are reported to `warn`.
    pub fn new(
        urls: &[String],
        settings: &'a ServerSettings,
        key: &str,
        stop_id: u32,
        cancellation: &CancellationToken,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Result<Self> {
        let servers = urls.iter().map(|url| Server::new(url, settings, key, cancellation));
        Ok(Self {
            servers: servers.collect::<Result<_>>()?,
            settings,
            stop_ids: Arc::from([stop_id]),
            params: SamplingParams::default(),
            cancellation: cancellation.clone(),
            warn,
            states: Arc::new(Mutex::new(vec![ServerState::default(); urls.len()])),
            slot_released: Arc::default(),
        })
    }

    /// Replaces the tokens that end a turn.
    pub fn with_stop_ids(self, ids: &[u32]) -> Self {
        Self { stop_ids: ids.into(), ..self }
    }

    pub fn with_params(self, params: SamplingParams) -> Self {
        Self { params, ..self }
    }

    /// Waits up to `servers.patience_seconds` for all servers to answer, and returns the base model
    /// of each. `check_starting` should fail once waiting is of no use, as when a server has died.
    pub fn bases(&self, check_starting: impl Fn() -> Result<()>) -> Result<Vec<Base>> {
        let started = Instant::now();
        let ask = |server: &Server| -> Result<Base, Setback> {
            let outage = match server.base() {
                Err(error) if is_outage(&error) => error,
                outcome => return Ok(outcome?),
            };
            if started.elapsed() > self.patience() {
                let hint = "start the server, or raise `servers.patience_seconds`";
                return Err(Setback::Permanent(failure(outage.to_string(), hint)));
            }
            check_starting()?;
            Err(Setback::Transient(outage))
        };

        let policy = RetryPolicy::constant(RETRY_WAIT);
        self.servers.iter().map(|server| policy.run(&self.cancellation, || ask(server))).collect()
    }

    /// The number of slots on all servers together.
    pub(super) fn concurrency(&self) -> usize {
        self.servers.len() * self.settings.episodes_each
    }

    /// Waits for a free slot, and takes it on the least busy server. A server that is down is the
    /// last resort.
    pub(super) fn take_slot(&self) -> Slot<'_> {
        let has_room = |state: &ServerState| state.episodes < self.settings.episodes_each;
        let mut states = self.states.lock();
        self.slot_released.wait_while(&mut states, |states| !states.iter().any(has_room));

        let (server, state) = states
            .iter_mut()
            .enumerate()
            .filter(|(_, state)| has_room(state))
            .min_by_key(|(_, state)| (state.down_since.is_some(), state.episodes))
            .expect("the wait ends only when a server has room");
        state.episodes += 1;
        Slot { pool: self, server }
    }

    pub(super) fn mark_up(&self, server: usize) {
        let mut states = self.states.lock();
        if states[server].down_since.take().is_some() {
            (self.warn)(format!("{} is back", self.servers[server].url()));
        }
    }

    /// Ends the job once every server has been down for longer than `servers.patience_seconds`.
    pub(super) fn mark_down(&self, server: usize, outage: &anyhow::Error) -> Result<()> {
        let mut states = self.states.lock();
        if states[server].down_since.is_none() {
            (self.warn)(format!("{outage}; its episodes wait, or move to another server"));
            states[server].down_since = Some(Instant::now());
        }

        let is_lost = |state: &ServerState| {
            state.down_since.is_some_and(|since| since.elapsed() > self.patience())
        };
        if states.iter().all(is_lost) {
            let hint = "start the servers again, and run the command again to resume";
            return Err(FatalError::hinted("no server is up", outage, hint));
        }
        Ok(())
    }

    fn patience(&self) -> Duration {
        Duration::from_secs_f64(self.settings.patience_seconds)
    }
}

/// The right to play one episode on a server. Dropping the slot frees it.
pub(super) struct Slot<'a> {
    pool: &'a Pool<'a>,
    /// An index into the pool's servers.
    pub(super) server: usize,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.pool.states.lock()[self.server].episodes -= 1;
        self.pool.slot_released.notify_one();
    }
}

/// Whether `error` means that the server is down. A proxy answers 502 to 504 for a server that is
/// down, and a server answers 503 while it starts.
pub(super) fn is_outage(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(HttpError::Unreachable { .. } | HttpError::Refused { status: 502..=504, .. })
    )
}
