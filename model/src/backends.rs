//! What differs between the two backends, as questions that a caller can ask of a config, and
//! loading and merging with whichever backend the config is for.

use std::path::Path;

use anyhow::Result;

use crate::config::ModelConfig;
use crate::decoder::Decoder;
use crate::memory::Footprint;
use crate::runtime::{Precision, Runtime};
use crate::transformers::loading::Loaded;
use crate::transformers::outline::Outline;
use crate::transformers::python::NewBackbone;

impl ModelConfig {
    /// Whether the native backend runs the model. Otherwise transformers does.
    pub fn is_native(&self) -> bool {
        self.outline.is_none()
    }

    /// The backend's name, as `model.backend` spells it.
    pub fn backend_name(&self) -> &'static str {
        if self.is_native() { "native" } else { "transformers" }
    }

    /// Whether a micro-batch's rows are packed end to end. Otherwise they are padded to the
    /// longest.
    pub fn packs_sequences(&self) -> bool {
        self.is_native()
    }

    /// Whether a prefix that several rows continue is computed once. Otherwise each row repeats it.
    pub fn shares_prefixes(&self) -> bool {
        self.is_native()
    }

    /// Whether the frozen weights can be held in 4 or 8 bits.
    pub fn can_be_quantized(&self) -> bool {
        self.is_native()
    }

    /// Whether the frozen weights can be sharded over several ranks.
    pub fn can_be_sharded(&self) -> bool {
        !self.is_native()
    }

    /// Shards the frozen weights over `ranks` ranks, if there are several and the backend can.
    pub fn sharded(self, ranks: usize) -> Self {
        let is_sharded = ranks > 1 && self.can_be_sharded();
        Self { shards: is_sharded.then_some(ranks), ..self }
    }

    /// Whether the native backend lacks the architecture, so that only transformers can run it.
    pub fn is_foreign(&self) -> bool {
        self.foreign_outline().is_some()
    }

    /// The outline, if the native backend lacks the architecture.
    pub(crate) fn foreign_outline(&self) -> Option<&Outline> {
        self.outline.as_deref().filter(|outline| outline.is_foreign)
    }

    /// [`ModelConfig::merge`] for any architecture. Only a foreign architecture is merged by
    /// transformers, which holds the whole model in memory.
    pub fn merge_on_backend(
        &self,
        base: &Path,
        adapter: &Path,
        precision: Precision,
        out: &Path,
        new_backbone: NewBackbone,
    ) -> Result<f64> {
        if self.is_foreign() {
            self.merge_with_transformers(base, adapter, precision, out, new_backbone)
        } else {
            self.merge(base, adapter, precision, out)
        }
    }
}

impl Decoder {
    /// Loads the folder's model on the backend that `config` is for. If the config is sharded, all
    /// ranks must call this at once. The native backend never calls `new_backbone`.
    pub fn load_on_backend(
        folder: &Path,
        config: ModelConfig,
        runtime: Runtime,
        new_backbone: NewBackbone,
    ) -> Result<(Self, Loaded)> {
        if !config.is_native() {
            return Self::load_with_transformers(folder, config, runtime, new_backbone);
        }

        let held_bytes = Footprint { config: &config, runtime }.weights();
        let decoder = Self::load_with_config(folder, config, runtime)?;
        Ok((decoder, Loaded { held_bytes, warnings: Vec::new(), soft_cap: None }))
    }
}
