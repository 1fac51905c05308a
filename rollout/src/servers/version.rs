//! One version of the LoRA adapter on the servers: publishing it, probing it, and removing it.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use arc_data::files::Fingerprint;
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::FatalError;
use crate::retry::{RetryPolicy, Setback};
use crate::servers::api::{CompletionRequest, Sampled, SamplingParams};
use crate::servers::pool::{Pool, REQUEST_RETRIES, RETRY_WAIT, is_outage};
use crate::servers::server::Server;

/// A server whose engine has just died may answer once more, with an error. After the wait, such a
/// server shows as down, and not as unable to load the adapter.
const LOAD_RETRIES: RetryPolicy = RetryPolicy::constant(Duration::from_secs(2)).max_retries(1);
const PROBE_RETRIES: RetryPolicy = RetryPolicy::constant(RETRY_WAIT).max_retries(REQUEST_RETRIES);
/// How many tokens [`Version::same_as_base`] compares.
const COMPARED_TOKENS: usize = 8;

/// One version of the adapter, or the base model, as the servers sample it. Dropping a version
/// unloads its adapter from the servers and deletes the adapter's folder.
pub struct Version<'a> {
    pub(super) pool: Pool<'a>,
    /// `None` for the base model.
    adapter: Option<PublishedAdapter>,
    /// The servers that have loaded the adapter since the last [`Version::take_unprobed`].
    unprobed: Mutex<BTreeSet<usize>>,
}

struct PublishedAdapter {
    /// The name under which the servers know the adapter.
    name: String,
    folder: TempDir,
}

impl<'a> Pool<'a> {
    /// The servers' base model, without an adapter.
    pub fn base(&self) -> Version<'a> {
        Version::new(self, None)
    }

    /// Has `save` write an adapter into a new folder in `parent`, and loads the adapter on every
    /// server that is up. The other servers get the adapter when they are back.
    pub fn publish(
        &self,
        parent: &Path,
        step: u64,
        save: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Version<'a>> {
        // Servers cache by name, so the name is random: no resumed run or other run will repeat it.
        std::fs::create_dir_all(parent)?;
        let folder = tempfile::Builder::new()
            .prefix(&format!("step-{step}-"))
            .rand_bytes(16)
            .tempdir_in(parent.canonicalize()?)?;
        let name = folder.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        save(folder.path())?;

        let version = Version::new(self, Some(PublishedAdapter { name, folder }));
        on_servers_in_parallel(0..self.servers.len(), |server| version.load_if_up(server))?;
        Ok(version)
    }
}

impl<'a> Version<'a> {
    fn new(pool: &Pool<'a>, adapter: Option<PublishedAdapter>) -> Self {
        Self { pool: pool.clone(), adapter, unprobed: Mutex::default() }
    }

    /// The servers' URLs. The other methods name a server by its index in this list.
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.pool.servers.iter().map(Server::url)
    }

    /// The adapter's folder, or `None` for the base model.
    pub fn folder(&self) -> Option<&Path> {
        self.adapter.as_ref().map(|adapter| adapter.folder.path())
    }

    /// The servers that have loaded the adapter since the last call. The first call returns all
    /// servers that are up. Later calls return servers that were down or have restarted.
    pub fn take_unprobed(&self) -> Vec<usize> {
        std::mem::take(&mut *self.unprobed.lock()).into_iter().collect()
    }

    /// Runs [`Version::probe`] on several servers in parallel.
    pub fn probe_all(
        &self,
        servers: &[usize],
        prompt_ids: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Vec<Option<Sampled>>> {
        let probe = |server| self.probe(server, prompt_ids, max_tokens, seed);
        on_servers_in_parallel(servers.iter().copied(), probe)
    }

    /// Samples a completion from a chosen server, so that the trainer can check the server's
    /// log-probabilities. Returns `None` if the server is down.
    pub fn probe(
        &self,
        server: usize,
        prompt_ids: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Option<Sampled>> {
        PROBE_RETRIES.run(&self.pool.cancellation, || {
            if !self.load_if_up(server)? {
                return Ok(None);
            }
            let sampled = self.complete(server, prompt_ids, max_tokens, seed);
            sampled.map(Some).map_err(Setback::Transient)
        })
    }

    /// The URLs of the servers that seem to ignore the adapter: their greedy continuation of
    /// `prompt_ids` has exactly the same log-probabilities with the adapter as without it.
    pub fn same_as_base(&self, prompt_ids: &[u32]) -> Vec<&str> {
        let greedy_logprobs = |server: &Server, adapter: Option<&str>| {
            let request = CompletionRequest {
                adapter,
                params: SamplingParams { temperature: 0.0, ..SamplingParams::default() },
                prompt_ids,
                max_tokens: COMPARED_TOKENS,
                stop_ids: &self.pool.stop_ids,
                seed: None,
            };
            server.complete(&request).ok().map(|sampled| sampled.logprobs)
        };

        let mut urls = Vec::new();
        for server in self.pool.servers.iter() {
            let with_adapter = greedy_logprobs(server, self.adapter_name());
            let without_adapter = greedy_logprobs(server, None);
            if with_adapter.is_some() && with_adapter == without_adapter {
                urls.push(server.url());
            }
        }
        urls
    }

    /// Makes sure that a server has the adapter, and tells the pool whether the server is up.
    /// Returns false if the server is down. Ends the job if the server refuses the adapter.
    pub(super) fn load_if_up(&self, server: usize) -> Result<bool> {
        let loaded = LOAD_RETRIES.run(&self.pool.cancellation, || match self.load(server) {
            Ok(()) => Ok(()),
            Err(error) if is_outage(&error) => Err(Setback::Permanent(error)),
            Err(error) => Err(Setback::Transient(error)),
        });

        match loaded {
            Ok(()) => {
                self.pool.mark_up(server);
                Ok(true)
            }
            Err(error) if is_outage(&error) => {
                self.pool.mark_down(server, &error)?;
                Ok(false)
            }
            Err(error) => {
                self.pool.cancellation.check()?;
                let hint = "the server must see the run folder under the same path, and have the \
                    flags that `arc-train serve` gives it; SGLang also needs the same \
                    SGLANG_ADMIN_API_KEY as the trainer";
                Err(FatalError::hinted("cannot load the adapter", error, hint))
            }
        }
    }

    /// Sends one completion request, without retries.
    pub(super) fn complete(
        &self,
        server: usize,
        prompt_ids: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Sampled> {
        // Each turn gets a seed of its own, or all turns would begin with the same random draws.
        let turn_seed = Fingerprint::default()
            .add(seed.to_le_bytes())
            .add(prompt_ids.len().to_le_bytes())
            .number();

        self.pool.servers[server].complete(&CompletionRequest {
            adapter: self.adapter_name(),
            params: self.pool.params,
            prompt_ids,
            max_tokens,
            stop_ids: &self.pool.stop_ids,
            seed: self.pool.settings.seeds.then_some(turn_seed),
        })
    }

    fn load(&self, server: usize) -> Result<()> {
        let Some(adapter) = &self.adapter else { return self.pool.servers[server].ping() };
        let was_missing =
            self.pool.servers[server].ensure_loaded(&adapter.name, adapter.folder.path())?;
        if was_missing {
            self.unprobed.lock().insert(server);
        }
        Ok(())
    }

    fn adapter_name(&self) -> Option<&str> {
        self.adapter.as_ref().map(|adapter| adapter.name.as_str())
    }
}

impl Drop for Version<'_> {
    fn drop(&mut self) {
        let Some(name) = self.adapter_name() else { return };
        for server in self.pool.servers.iter() {
            server.unload(name);
        }
    }
}

/// Runs `work` for each server on a thread of its own. The results are in the order of `servers`.
fn on_servers_in_parallel<T: Send>(
    servers: impl IntoIterator<Item = usize>,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            servers.into_iter().map(|server| scope.spawn(move || work(server))).collect();

        let mut results = Vec::new();
        for thread in threads {
            let result = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            results.push(result?);
        }
        Ok(results)
    })
}
