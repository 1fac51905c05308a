//! Several servers as one policy. An episode stays on one, whose cache has its context, and moves
//! only if that one is down.

use arc_data::files::failure;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_data::files::Fingerprint;
use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

use crate::servers::api::{CompletionRequest, Sampled, SamplingParams};
use crate::servers::http::Failure;
use crate::servers::server::{Base, Server};
use crate::servers::settings::ServerSettings;
use crate::{CancellationToken, FatalError, episode_seed};

/// How often a server that is up may fail one request.
const TRIES: u32 = 3;
const PAUSE: Duration = Duration::from_millis(500);

/// A clone is a handle to the same servers.
#[derive(Clone)]
pub struct Pool<'a> {
    servers: Arc<[Server]>,
    settings: &'a ServerSettings,
    stop_ids: Arc<[u32]>,
    params: SamplingParams,
    cancellation: CancellationToken,
    warn: &'a (dyn Fn(String) + Sync),
    states: Arc<Mutex<Vec<State>>>,
    released: Arc<Condvar>,
}

#[derive(Clone, Default)]
struct State {
    episodes: usize,
    down_since: Option<Instant>,
}

/// One state of the adapter, as a policy. Dropping it takes it off the servers and the disk.
pub struct Version<'a> {
    pub(crate) pool: Pool<'a>,
    /// Its name and folder, or `None` for the base.
    adapter: Option<(String, TempDir)>,
    /// The servers that have loaded it since [`Version::take_unprobed`].
    unprobed: Mutex<BTreeSet<usize>>,
}

impl<'a> Pool<'a> {
    /// Makes no request yet. Outages are reported to `warn`.
    pub fn new(
        urls: &[String],
        settings: &'a ServerSettings,
        key: &str,
        stop_id: u32,
        cancellation: &CancellationToken,
        warn: &'a (dyn Fn(String) + Sync),
    ) -> Result<Self> {
        let servers = urls.iter().map(|url| Server::new(url, settings, key, cancellation));
        let servers = servers.collect::<Result<_>>()?;
        let states = Arc::new(Mutex::new(vec![State::default(); urls.len()]));
        let (cancellation, (params, released)) = (cancellation.clone(), Default::default());
        let stop_ids = Arc::from([stop_id]);
        Ok(Self { servers, settings, stop_ids, params, cancellation, warn, states, released })
    }

    /// The same, where any of these ends a turn.
    pub fn with_stop_ids(self, ids: &[u32]) -> Self {
        Self { stop_ids: ids.into(), ..self }
    }

    pub fn with_params(self, params: SamplingParams) -> Self {
        Self { params, ..self }
    }

    /// The servers' base, without an adapter.
    pub fn base(&self) -> Version<'a> {
        Version { pool: self.clone(), adapter: None, unprobed: Mutex::default() }
    }

    /// Waits for every server to answer. `is_coming` fails if waiting is of no use.
    pub fn bases(&self, is_coming: impl Fn() -> Result<()>) -> Result<Vec<Base>> {
        let started = Instant::now();
        let wait = |server: &Server| loop {
            match server.base() {
                Err(error) if is_outage(&error) && started.elapsed() > self.patience() => {
                    return Err(failure(
                        error.to_string(),
                        "start it, or raise `servers.patience_seconds`",
                    ));
                }
                Err(error) if is_outage(&error) => {
                    is_coming().and_then(|()| Ok(self.cancellation.sleep(PAUSE)?))?;
                }
                answer => return answer,
            }
        };
        self.servers.iter().map(wait).collect()
    }

    /// Has `save` write an adapter into a new folder in `parent`, and loads it on each server that
    /// is up. The others get it when they are back.
    pub fn publish(
        &self,
        parent: &Path,
        step: u64,
        save: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Version<'a>> {
        // Servers cache by name, so a name is random: no resumed or other run will repeat it.
        std::fs::create_dir_all(parent)?;
        let mut naming = tempfile::Builder::new();
        let prefix = format!("step-{step}-");
        let folder = naming.prefix(&prefix).rand_bytes(16).tempdir_in(parent.canonicalize()?)?;
        save(folder.path())?;
        let name = folder.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        let version = Version {
            pool: self.clone(),
            adapter: Some((name, folder)),
            unprobed: Mutex::default(),
        };
        at_once(0..self.servers.len(), |server| version.load_on(server))?;
        Ok(version)
    }

    /// Notes whether a server is up, and gives up once none has been for too long.
    fn note(&self, server: usize, outage: Option<&anyhow::Error>) -> Result<()> {
        let mut states = self.states.lock();
        let Some(outage) = outage else {
            if states[server].down_since.take().is_some() {
                (self.warn)(format!("{} is back", self.servers[server].client.url));
            }
            return Ok(());
        };
        states[server].down_since.get_or_insert_with(|| {
            (self.warn)(format!("{outage}; its episodes wait, or move to another server"));
            Instant::now()
        });
        let is_lost =
            |state: &State| state.down_since.is_some_and(|since| since.elapsed() > self.patience());
        if states.iter().all(is_lost) {
            let hint = "start the servers again, and run the command again to resume";
            return Err(FatalError::hinted("no server is up", outage, hint));
        }
        Ok(())
    }

    pub(crate) fn concurrency(&self) -> usize {
        self.servers.len() * self.settings.episodes_each
    }

    pub(crate) fn session(&self, seed: u64) -> Session<'_> {
        Session { pool: self, lease: None, seed }
    }

    /// A slot on the least loaded server. One that is down is the last resort.
    fn lease(&self) -> Lease<'_> {
        let has_room = |state: &State| state.episodes < self.settings.episodes_each;
        let mut states = self.states.lock();
        self.released.wait_while(&mut states, |states| !states.iter().any(has_room));
        let free = states.iter_mut().enumerate().filter(|(_, state)| has_room(state));
        let best = free.min_by_key(|(_, state)| (state.down_since.is_some(), state.episodes));
        let (server, state) = best.expect("one has room");
        state.episodes += 1;
        Lease { pool: self, server }
    }

    fn patience(&self) -> Duration {
        Duration::from_secs_f64(self.settings.patience_seconds)
    }
}

/// Does `work` for each server, on a thread each.
fn at_once<T: Send>(
    servers: impl IntoIterator<Item = usize>,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            servers.into_iter().map(|server| scope.spawn(move || work(server))).collect();
        let join = |thread: std::thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

/// A proxy answers 502 to 504 for a server that is down, and a server 503 while it starts.
fn is_outage(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(Failure::Unreachable { .. } | Failure::Refused { status: 502..=504, .. })
    )
}

impl Version<'_> {
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.pool.servers.iter().map(|server| &server.client.url[..])
    }

    /// Where its adapter lies, unless it is the base.
    pub fn folder(&self) -> Option<&Path> {
        self.adapter.as_ref().map(|(_, folder)| folder.path())
    }

    /// The servers that have loaded it since the last call: at first all that are up, and later
    /// those that were down or have restarted.
    pub fn take_unprobed(&self) -> Vec<usize> {
        std::mem::take(&mut *self.unprobed.lock()).into_iter().collect()
    }

    /// [`Version::probe`] on those servers at once.
    pub fn probe_all(
        &self,
        servers: &[usize],
        ids: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Vec<Option<Sampled>>> {
        at_once(servers.iter().copied(), |server| self.probe(server, ids, max_tokens, seed))
    }

    /// One completion from the server at that place in [`Version::urls`]. `None` if it is down.
    pub fn probe(
        &self,
        server: usize,
        ids: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Option<Sampled>> {
        let mut failures = 0;
        while self.load_on(server)? {
            match self.complete(server, ids, max_tokens, seed) {
                Err(_) if failures + 1 < TRIES => failures += 1,
                sampled => return sampled.map(Some),
            }
            self.pool.cancellation.sleep(PAUSE)?;
        }
        Ok(None)
    }

    /// The servers whose greedy log-probabilities after `ids` are exactly those of their base.
    pub fn same_as_base(&self, ids: &[u32]) -> Vec<&str> {
        let params = SamplingParams { temperature: 0.0, ..SamplingParams::default() };
        let (name, stop_ids) =
            (self.adapter.as_ref().map(|(name, _)| &name[..]), &self.pool.stop_ids);
        let is_same = |server: &&Server| {
            let request = |adapter| CompletionRequest {
                adapter,
                params,
                ids,
                max_tokens: 8,
                stop_ids,
                seed: None,
            };
            let [own, base] = [name, None].map(|adapter| server.complete(&request(adapter)).ok());
            own.zip(base).is_some_and(|(own, base)| own.logprobs == base.logprobs)
        };
        self.pool.servers.iter().filter(is_same).map(|server| &server.client.url[..]).collect()
    }

    /// Whether the server is up, and so has the adapter now.
    fn load_on(&self, server: usize) -> Result<bool> {
        let load = || match &self.adapter {
            Some((name, folder)) => {
                let is_new = self.pool.servers[server].ensure_loaded(name, folder.path())?;
                self.unprobed.lock().extend(is_new.then_some(server));
                Ok(())
            }
            None => self.pool.servers[server].base_card().map(drop),
        };
        // A server whose engine has just died may answer once more, with an error.
        let loaded = load().or_else(|error| match is_outage(&error) {
            true => Err(error),
            false => {
                self.pool.cancellation.sleep(4 * PAUSE).map_err(Into::into).and_then(|()| load())
            }
        });
        match loaded {
            Ok(()) => self.pool.note(server, None).map(|()| true),
            Err(error) if is_outage(&error) => self.pool.note(server, Some(&error)).map(|()| false),
            Err(error) => {
                self.pool.cancellation.check()?;
                let hint = "it must see the run folder under the same path, and be started as \
                    `arc-train serve` does it; SGLang also needs SGLANG_ADMIN_API_KEY on both sides";
                Err(FatalError::hinted("cannot load the adapter", error, hint))
            }
        }
    }

    fn complete(
        &self,
        server: usize,
        ids: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Sampled> {
        let Pool { ref servers, settings, ref stop_ids, params, .. } = self.pool;
        // Each turn has a seed of its own, or all would begin with the same draws.
        let seed =
            Fingerprint::default().add(seed.to_le_bytes()).add(ids.len().to_le_bytes()).number();
        let seed = settings.seeds.then_some(seed);
        let adapter = self.adapter.as_ref().map(|(name, _)| &name[..]);
        servers[server].complete(&CompletionRequest {
            adapter,
            params,
            ids,
            max_tokens,
            stop_ids,
            seed,
        })
    }
}

impl Drop for Version<'_> {
    fn drop(&mut self) {
        if let Some((name, _)) = &self.adapter {
            self.pool.servers.iter().for_each(|server| server.unload(name));
        }
    }
}

struct Lease<'a> {
    pool: &'a Pool<'a>,
    server: usize,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.pool.states.lock()[self.server].episodes -= 1;
        self.pool.released.notify_one();
    }
}

/// An episode's place on the servers.
pub(crate) struct Session<'a> {
    pool: &'a Pool<'a>,
    lease: Option<Lease<'a>>,
    seed: u64,
}

impl Session<'_> {
    pub(crate) fn turn(&mut self, version: &Version, ids: &[u32], most: usize) -> Result<Sampled> {
        let (pool, mut failures) = (self.pool, 0);
        loop {
            let server = self.lease.get_or_insert_with(|| pool.lease()).server;
            let error = match version.complete(server, ids, most, self.seed) {
                Ok(sampled) => return pool.note(server, None).map(|()| sampled),
                Err(error) => error,
            };
            pool.cancellation.sleep(PAUSE)?;
            // It may be down, or have restarted and lost the adapter.
            if version.load_on(server)? {
                failures += 1;
            } else {
                self.lease = None;
            }
            if failures == TRIES {
                return Err(error);
            }
        }
    }

    pub(crate) fn next_segment(&mut self) {
        self.seed = episode_seed("segment", &[self.seed]);
    }
}
