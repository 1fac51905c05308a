//! A pool of sampling servers. It tracks which servers are up, and admits episodes to them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_data::files::failure;
use parking_lot::Mutex;

use crate::admission::{Admission, Capacity};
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
    pub(super) admission: Arc<Admission>,
    /// When each server went down, in the order of `servers`. `None` for a server that is up.
    down_since: Arc<Mutex<Vec<Option<Instant>>>>,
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
        let unsized_server = Capacity { slots: settings.slots(false), tokens: usize::MAX };
        let servers = urls.iter().map(|url| Server::new(url, settings, key, cancellation));
        Ok(Self {
            servers: servers.collect::<Result<_>>()?,
            settings,
            stop_ids: Arc::from([stop_id]),
            params: SamplingParams::default(),
            cancellation: cancellation.clone(),
            warn,
            admission: Admission::new(vec![unsized_server; urls.len()], usize::MAX),
            down_since: Arc::new(Mutex::new(vec![None; urls.len()])),
        })
    }

    /// Replaces the tokens that end a turn.
    pub fn with_stop_ids(self, ids: &[u32]) -> Self {
        Self { stop_ids: ids.into(), ..self }
    }

    /// Asks the servers for the sizes of their KV caches, by which episodes are then admitted. The
    /// servers must be up. `max_tokens` is the length of the longest possible context.
    pub fn with_cache_sizes(self, max_tokens: usize) -> Self {
        let capacity_of = |server: &Server| {
            let tokens = server.cache_tokens();
            let slots = self.settings.slots(tokens.is_some());
            Capacity { slots, tokens: tokens.unwrap_or(usize::MAX) }
        };
        Self { admission: Admission::new(self.servers.iter().map(capacity_of), max_tokens), ..self }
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

    pub(super) fn mark_up(&self, server: usize) {
        let mut down_since = self.down_since.lock();
        if down_since[server].take().is_some() {
            self.admission.set_down(server, false);
            (self.warn)(format!("{} is back", self.servers[server].url()));
        }
    }

    /// Ends the job once every server has been down for longer than `servers.patience_seconds`.
    pub(super) fn mark_down(&self, server: usize, outage: &anyhow::Error) -> Result<()> {
        let mut down_since = self.down_since.lock();
        if down_since[server].is_none() {
            (self.warn)(format!("{outage}; its episodes wait, or move to another server"));
            down_since[server] = Some(Instant::now());
            self.admission.set_down(server, true);
        }

        let is_lost =
            |since: &Option<Instant>| since.is_some_and(|since| since.elapsed() > self.patience());
        if down_since.iter().all(is_lost) {
            let hint = "start the servers again, and run the command again to resume";
            return Err(FatalError::hinted("no server is up", outage, hint));
        }
        Ok(())
    }

    fn patience(&self) -> Duration {
        Duration::from_secs_f64(self.settings.patience_seconds)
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
