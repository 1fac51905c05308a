//! A LoRA adapter's values. All its matrices lie in one flat buffer, so that the optimiser and the
//! exchange between ranks each handle a single tensor. `peft.rs` saves and loads adapters.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Kind, Tensor};

use crate::config::ModelConfig;
use crate::runtime::Runtime;

/// How peft's name for an `A` matrix, `[rank, inputs]`, ends.
pub(crate) const LORA_A: &str = "lora_A.weight";
/// How peft's name for a `B` matrix, `[outputs, rank]`, ends.
pub(crate) const LORA_B: &str = "lora_B.weight";

/// The rank and scale of an adapter. The layers that it is on are part of [`ModelConfig`].
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoraSettings {
    /// The rank of the update to each adapted layer.
    #[default = 32]
    pub rank: u32,
    /// Each layer's update is scaled by `alpha / rank`.
    #[default = 32]
    pub alpha: u32,
}

impl LoraSettings {
    /// The number of parameters in an adapter with these settings.
    pub(crate) fn parameters(self, config: &ModelConfig) -> i64 {
        i64::from(self.rank) * config.adapter_parameters_per_rank()
    }
}

/// LoRA on the model's target layers, in one flat fp32 buffer.
pub struct Adapter {
    pub(crate) settings: LoraSettings,
    pub(crate) config: ModelConfig,
    pub(crate) runtime: Runtime,
    /// `[parameters]`, in the order of [`ModelConfig::rank_one_matrices`].
    values: Tensor,
}

impl Adapter {
    /// As in peft, `A` is uniform within `1 / sqrt(inputs)` and `B` is zero.
    pub(crate) fn initial(
        config: &ModelConfig,
        runtime: Runtime,
        settings: LoraSettings,
        seed: u64,
    ) -> Self {
        let adapter = Self::zeros(config, runtime, settings);
        let mut random = ChaCha8Rng::seed_from_u64(seed);

        for (name, mut matrix) in adapter.matrices(&adapter.values) {
            if name.ends_with(LORA_A) {
                let inputs = matrix.size()[1];
                let bound = (inputs as f32).sqrt().recip();
                let draws: Vec<f32> =
                    (0..matrix.numel()).map(|_| random.random_range(-bound..bound)).collect();
                matrix.copy_(&Tensor::from_slice(&draws).view_as(&matrix));
            }
        }
        adapter
    }

    /// An adapter whose `A`s are zero too, as a buffer to copy values into.
    pub fn zeros(config: &ModelConfig, runtime: Runtime, settings: LoraSettings) -> Self {
        let values = Tensor::zeros([settings.parameters(config)], (Kind::Float, runtime.device));
        Self { settings, config: config.clone(), runtime, values }
    }

    /// `alpha / rank`
    pub(crate) fn scale(&self) -> f64 {
        f64::from(self.settings.alpha) / f64::from(self.settings.rank)
    }

    /// Whether every `B` is zero, as before the first update.
    pub fn changes_nothing(&self) -> bool {
        let matrices = self.matrices(&self.values);
        let mut b_matrices = matrices.into_iter().filter(|(name, _)| !name.ends_with(LORA_A));
        b_matrices.all(|(_, matrix)| matrix.count_nonzero(None).int64_value(&[]) == 0)
    }

    pub fn settings(&self) -> LoraSettings {
        self.settings
    }

    /// The flat buffer, which an optimiser updates in place.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Views of `flat` as matrices, under peft's names. `flat` is the adapter's values, or a
    /// gradient with the same layout.
    pub fn matrices(&self, flat: &Tensor) -> Vec<(String, Tensor)> {
        let rank = i64::from(self.settings.rank);
        let mut matrices = Vec::new();
        let mut start = 0;

        for (name, [mut rows, mut columns]) in self.config.rank_one_matrices() {
            if name.ends_with(LORA_A) {
                rows *= rank;
            } else {
                columns *= rank;
            }
            matrices.push((name, flat.narrow(0, start, rows * columns).view([rows, columns])));
            start += rows * columns;
        }
        matrices
    }

    /// A snapshot in a buffer of its own, which later updates do not reach.
    pub(crate) fn copy(&self) -> Self {
        Self { config: self.config.clone(), values: self.values.copy(), ..*self }
    }
}
