//! A loaded model, and its log-probabilities without gradients. `backprop.rs` has the gradients,
//! and `sampler` the sampling.

use std::path::Path;

use anyhow::{Result, ensure};
use arc_ops::{OutOfMemory, catch_failure};
use tch::Tensor;

use crate::adapter::{Adapter, LoraSettings};
use crate::backbone::{Backbone, Context, Row};
use crate::config::ModelConfig;
use crate::head::Head;
use crate::native::layers::NativeModel;
use crate::runtime::Runtime;
use crate::weights::TensorFiles;

/// A frozen causal language model: the layers of either backend, and this crate's output layer.
pub struct Decoder {
    pub(crate) config: ModelConfig,
    pub(crate) runtime: Runtime,
    pub(crate) backbone: Box<dyn Backbone>,
    pub(crate) head: Head,
}

impl Decoder {
    /// Loads a model from a folder in transformers' layout, on the native backend.
    pub fn load(folder: &Path, runtime: Runtime) -> Result<Self> {
        Self::load_with_config(folder, ModelConfig::load(folder)?, runtime)
    }

    /// As [`Decoder::load`], with a config that the caller has adjusted, as by
    /// [`ModelConfig::varied`].
    pub fn load_with_config(folder: &Path, config: ModelConfig, runtime: Runtime) -> Result<Self> {
        ensure!(config.is_native(), "this config is for the transformers back end");

        let files = TensorFiles::of_model(folder)?;
        let (model, head) = NativeModel::load(&files, config.clone(), runtime)?;
        Ok(Self { config, runtime, backbone: Box::new(model), head })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn runtime(&self) -> Runtime {
        self.runtime
    }

    /// The log-probabilities of the rows' targets, in order: fp32 `[N]`.
    pub fn logprobs(&self, adapter: Option<&Adapter>, rows: &[Row]) -> Tensor {
        self.logprobs_after(adapter, &Context::default(), rows)
    }

    /// Takes tokens that later rows will continue. The native backend runs them only once.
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

    /// How many other tokens have nearly the same row in the output layer as `id`. Tokens that
    /// pre-training never saw have such twins, and no adapter on the blocks can make the model tell
    /// twins apart.
    pub fn twins_of(&self, id: u32) -> usize {
        self.head.twins_of(id)
    }

    /// Runs one rank's `passes`, and turns their panics into errors.
    ///
    /// With sharded weights, all ranks must call this together. They then make equally many passes,
    /// and if one rank runs out of memory, all of them return that error.
    pub fn in_step<T>(&self, with_backward: bool, passes: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = catch_failure(|| {
            let output = passes()?;
            self.backbone.wait_for_other_ranks(with_backward);
            Ok(output)
        });

        if result.as_ref().is_err_and(anyhow::Error::is::<OutOfMemory>) {
            catch_failure(|| {
                self.backbone.abandon_pass();
                Ok(())
            })?;
        }
        result
    }

    /// The token id of each of the rows' targets, `[N]`.
    pub(crate) fn target_ids(&self, rows: &[Row]) -> Tensor {
        let ids = rows.iter().flat_map(|row| row.targets.iter().map(|&index| row.ids[index]));
        self.runtime.indices(ids)
    }
}

impl Adapter {
    /// An adapter that changes nothing yet, initialised as peft does it.
    pub fn new(decoder: &Decoder, settings: LoraSettings, seed: u64) -> Self {
        Self::initial(&decoder.config, decoder.runtime, settings, seed)
    }
}
