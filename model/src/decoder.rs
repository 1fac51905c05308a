use std::path::Path;

use anyhow::{Result, ensure};
use arc_ops::{OutOfMemory, catch_failure};
use tch::Tensor;

use crate::adapter::{Adapter, LoraSettings};
use crate::backbone::{Backbone, Context, Row};
use crate::config::ModelConfig;
use crate::head::Head;
use crate::native::layers::Native;
use crate::runtime::Runtime;
use crate::weights::TensorFiles;

/// A frozen causal language model: the layers of either back end, under our output layer.
pub struct Decoder {
    pub(crate) config: ModelConfig,
    pub(crate) runtime: Runtime,
    pub(crate) backbone: Box<dyn Backbone>,
    pub(crate) head: Head,
}

impl Decoder {
    /// Loads a model from a folder in transformers' layout, on the native back end.
    pub fn load(folder: &Path, runtime: Runtime) -> Result<Self> {
        Self::load_with_config(folder, ModelConfig::load(folder)?, runtime)
    }

    /// The same, for the folder's config after [`ModelConfig::varied`].
    pub fn load_with_config(folder: &Path, config: ModelConfig, runtime: Runtime) -> Result<Self> {
        ensure!(config.is_native(), "this config is for the transformers back end");
        let (layers, head) =
            Native::load(&TensorFiles::of_model(folder)?, config.clone(), runtime)?;
        Ok(Self { config, runtime, backbone: Box::new(layers), head })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn runtime(&self) -> Runtime {
        self.runtime
    }

    /// The log-probabilities of the rows' targets, in order.
    pub fn logprobs(&self, adapter: Option<&Adapter>, rows: &[Row]) -> Tensor {
        self.logprobs_after(adapter, &Context::default(), rows)
    }

    /// Takes tokens that later rows will continue. The native back end runs them only once.
    pub fn context(&self, adapter: Option<&Adapter>, ids: &[u32]) -> Context {
        self.backbone.context(adapter, ids)
    }

    /// As [`Decoder::logprobs`], for rows that each continue `context`.
    pub fn logprobs_after(
        &self,
        adapter: Option<&Adapter>,
        context: &Context,
        rows: &[Row],
    ) -> Tensor {
        let targets = self.target_ids(rows);
        self.head.logprobs(&self.backbone.states(adapter, context, rows), &targets)
    }

    /// How many other tokens have nearly the same row of the output layer. Tokens that pre-training
    /// never saw do, and no adapter on the blocks can make the model tell them apart.
    pub fn twins_of(&self, id: u32) -> usize {
        self.head.twins_of(id)
    }

    /// Runs a rank's passes, with failures as errors. Ranks that share the weights must all call
    /// it. They then make equally many passes, and if one runs out of memory, all report that.
    pub fn in_step<T>(&self, with_backward: bool, passes: impl FnOnce() -> Result<T>) -> Result<T> {
        let result =
            catch_failure(|| passes().inspect(|_| self.backbone.wait_for_others(with_backward)));
        if result.as_ref().is_err_and(anyhow::Error::is::<OutOfMemory>) {
            catch_failure(|| {
                self.backbone.abandon_pass();
                Ok(())
            })?;
        }
        result
    }

    pub(crate) fn target_ids(&self, rows: &[Row]) -> Tensor {
        self.runtime.indices(rows.iter().flat_map(|row| row.targets.iter().map(|&at| row.ids[at])))
    }
}

impl Adapter {
    /// An adapter that changes nothing yet, initialised as peft does it.
    pub fn new(decoder: &Decoder, settings: LoraSettings, seed: u64) -> Self {
        Self::initial(&decoder.config, decoder.runtime, settings, seed)
    }
}
