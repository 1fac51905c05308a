//! vLLM or SGLang, as [`Inference`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder, Precision, Runtime};
use arc_rollout::Policy;
use arc_rollout::servers::{BaseDifference, Latest, Pool, SamplingParams, Version};
use arc_settings::{EvalSettings, Purpose};

use crate::setup::inference::{Inference, Wait, Work};
use crate::setup::servers::Servers;
use crate::setup::workers::Workers;

const UNPUBLISHED: &str = "nothing has been published to the servers";

pub(crate) struct Remote<'a> {
    workers: Workers<'a>,
    pool: Pool<'a>,
    /// Where adapters are written for the servers.
    folder: PathBuf,
    /// RL holds the servers to its trainer. Evaluation has no model, so its checks are here.
    purpose: Purpose,
    published: Option<Arc<Version<'a>>>,
    number: u64,
    latest: Arc<Latest<'a>>,
    /// Stops those that it launched, after the versions have been unloaded.
    servers: Servers<'a>,
}

impl<'a> Remote<'a> {
    /// Waits for the servers.
    pub(crate) fn new(servers: Servers<'a>, folder: PathBuf, purpose: Purpose) -> Result<Self> {
        let workers = servers.workers;
        let pool = servers.connect()?.with_params(params_for(purpose, &workers.config().eval));
        let (published, latest) = (None, Arc::new(Latest::new(pool.clone())));
        Ok(Self { workers, pool, folder, purpose, published, number: 0, latest, servers })
    }
}

fn params_for(purpose: Purpose, eval: &EvalSettings) -> SamplingParams {
    let mut params = SamplingParams::default();
    if purpose == Purpose::Eval {
        (params.temperature, params.top_k, params.top_p, params.min_p) =
            (eval.temperature, eval.top_k, eval.top_p, eval.min_p);
    }
    params
}

impl<'a> Inference<'a> for Remote<'a> {
    fn read_adapter(&self, folder: &Path) -> Result<Adapter> {
        Adapter::read(folder, &self.workers.model.shape, Runtime::new(Precision::Fp32, None))
    }

    fn publish(&mut self, version: u64, adapter: Option<&Adapter>) -> Result<()> {
        (self.published, self.number) = (None, version);
        let Some(adapter) = adapter else {
            self.published = Some(Arc::new(self.pool.base()));
            return Ok(());
        };
        let base = self.workers.model.name();
        let version =
            self.pool.publish(&self.folder, version, |folder| adapter.save(folder, &base))?;
        if self.purpose == Purpose::Eval && !adapter.changes_nothing() {
            for url in version.same_as_base(&Vec::from_iter(1..=16)) {
                let finding = format!(
                    "{url} gives exactly the base's log-probabilities with the adapter, and so seems \
                     to ignore it"
                );
                self.servers.tolerate(BaseDifference::Adapter, &finding)?;
            }
        }
        self.published = Some(Arc::new(version));
        Ok(())
    }

    fn sample_for(&mut self, purpose: Purpose, _: &Decoder) -> Result<()> {
        self.pool = self.pool.clone().with_params(params_for(purpose, &self.workers.config().eval));
        self.purpose = purpose;
        Ok(())
    }

    fn serve(&mut self, _: usize, work: Work) -> Result<()> {
        work(self.published.as_deref().context(UNPUBLISHED)?)
    }

    fn continuous(&mut self, _: usize) -> Arc<dyn Policy + Send + 'a> {
        self.latest.clone()
    }

    fn resume(&mut self, wait: Wait) -> Result<()> {
        self.latest.set(self.number, self.published.clone().context(UNPUBLISHED)?);
        wait()
    }

    fn in_background(&self) -> Option<Arc<Version<'a>>> {
        self.published.clone()
    }
}
