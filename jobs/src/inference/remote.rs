//! [`Inference`] by vLLM or SGLang servers. Publishing an adapter writes it to a folder, from which each
//! server loads it.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder, Precision, Runtime};
use arc_rollout::servers::{BaseDifference, Latest, Pool, SamplingParams, Version};
use arc_rollout::{EpisodePool, Policy};
use arc_settings::{EvalSettings, Purpose};

use super::sampler::{Inference, Unprobed, Wait};
use super::servers::Servers;
use crate::job::Job;

const UNPUBLISHED: &str = "nothing has been published to the servers";

pub(crate) struct Remote<'a> {
    job: &'a Job,
    pool: Pool<'a>,
    /// Where adapters are written for the servers.
    folder: PathBuf,
    /// RL checks the servers against its trainer. An evaluation has no trainer, so
    /// [`Remote::check_adapter_is_used`] checks them instead.
    purpose: Purpose,
    published: Option<Arc<Version<'a>>>,
    /// The number of steps that the published adapter has taken.
    number: u64,
    /// The continuous policy, which changes to the newest version between an episode's turns.
    latest: Arc<Latest<'a>>,
    /// The versions that RL's unfinished groups may still be using, oldest first, each with its number.
    /// A server unloads a version once nothing holds it.
    recent: VecDeque<(u64, Arc<Version<'a>>)>,
    /// The most versions that `recent` holds.
    recent_limit: usize,
    /// Dropping the last handle stops the servers that were launched. It must be the last field, so that the
    /// versions above are unloaded first.
    servers: Rc<Servers<'a>>,
}

impl<'a> Remote<'a> {
    /// Waits until the servers answer.
    pub(crate) fn new(servers: Servers<'a>, folder: PathBuf, purpose: Purpose) -> Result<Self> {
        let pool = servers.connect()?;
        Ok(Self::on_pool(Rc::new(servers), pool, folder, purpose))
    }

    fn on_pool(
        servers: Rc<Servers<'a>>,
        pool: Pool<'a>,
        folder: PathBuf,
        purpose: Purpose,
    ) -> Self {
        let job = servers.job;
        let pool = pool.with_params(params_for(purpose, &job.config.eval));
        let latest = Arc::new(Latest::new(pool.clone()));
        let recent_limit = if purpose == Purpose::Rl { job.config.staleness() + 1 } else { 0 };
        Self {
            job,
            pool,
            folder,
            purpose,
            published: None,
            number: 0,
            latest,
            recent: VecDeque::new(),
            recent_limit: recent_limit as usize,
            servers,
        }
    }

    /// Refuses a server that gives the base model's log-probabilities although it has `version`.
    fn check_adapter_is_used(&self, version: &Version) -> Result<()> {
        let arbitrary_tokens: Vec<u32> = (1..=16).collect();
        for url in version.same_as_base(&arbitrary_tokens) {
            let finding = format!(
                "{url} gives exactly the base's log-probabilities with the adapter, and so seems to \
                 ignore it"
            );
            self.servers.tolerate(BaseDifference::Adapter, &finding)?;
        }
        Ok(())
    }
}

fn params_for(purpose: Purpose, eval: &EvalSettings) -> SamplingParams {
    let mut params = SamplingParams::default();
    if purpose == Purpose::Eval {
        params.temperature = eval.temperature;
        params.top_k = eval.top_k;
        params.top_p = eval.top_p;
        params.min_p = eval.min_p;
    }
    params
}

impl<'a> Inference<'a> for Remote<'a> {
    fn read_adapter(&self, folder: &Path) -> Result<Adapter> {
        Adapter::read(folder, &self.job.model.shape, Runtime::new(Precision::Fp32, None))
    }

    fn publish(&mut self, version: u64, adapter: Option<&Adapter>) -> Result<()> {
        self.published = None;
        self.number = version;
        let Some(adapter) = adapter else {
            self.published = Some(Arc::new(self.pool.base()));
            return Ok(());
        };

        let base = self.job.model.name();
        let version =
            self.pool.publish(&self.folder, version, |folder| adapter.save(folder, &base))?;
        if self.purpose == Purpose::Eval && !adapter.changes_nothing() {
            self.check_adapter_is_used(&version)?;
        }

        let version = Arc::new(version);
        self.recent.push_back((self.number, Arc::clone(&version)));
        if self.recent.len() > self.recent_limit {
            self.recent.pop_front();
        }
        self.published = Some(version);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.published.is_some()
    }

    fn sample_for(&mut self, purpose: Purpose, _: &Decoder) -> Result<()> {
        self.pool = self.pool.clone().with_params(params_for(purpose, &self.job.config.eval));
        self.purpose = purpose;
        Ok(())
    }

    fn play(&mut self, pool: &EpisodePool) -> Result<()> {
        pool.play_all(self.published.as_deref().context(UNPUBLISHED)?)
    }

    fn continuous(&mut self, _: usize) -> Arc<dyn Policy + Send + 'a> {
        self.recent.clear();
        self.latest.clone()
    }

    fn resume(&mut self, wait: Wait) -> Result<()> {
        self.latest.set(self.number, self.published.clone().context(UNPUBLISHED)?);
        wait()
    }

    fn share_for_evaluation(&self) -> Option<Box<dyn Inference<'a> + 'a>> {
        let servers = Rc::clone(&self.servers);
        Some(Box::new(Self::on_pool(
            servers,
            self.pool.clone(),
            self.folder.clone(),
            Purpose::Eval,
        )))
    }

    fn take_unprobed(&mut self) -> Vec<Unprobed<'a>> {
        let mut unprobed = Vec::new();
        for (number, version) in &self.recent {
            let servers = version.take_unprobed();
            if !servers.is_empty() {
                unprobed.push(Unprobed { number: *number, version: Arc::clone(version), servers });
            }
        }
        unprobed
    }
}
