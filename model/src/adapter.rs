use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Kind, Tensor};

use crate::config::ModelConfig;
use crate::runtime::Runtime;

const LORA_A: &str = "lora_A.weight";

/// The `[lora]` section of a config.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoraSettings {
    /// The rank of each update.
    #[default = 32]
    pub rank: u32,
    /// Updates are scaled by `alpha / rank`.
    #[default = 32]
    pub alpha: u32,
}

impl LoraSettings {
    pub(crate) fn parameters(self, config: &ModelConfig) -> i64 {
        i64::from(self.rank) * config.adapter_size()
    }
}

/// LoRA on the model's target layers, in one flat fp32 buffer.
pub struct Adapter {
    pub(crate) settings: LoraSettings,
    pub(crate) config: ModelConfig,
    pub(crate) runtime: Runtime,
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
                let bound = (matrix.size()[1] as f32).sqrt().recip();
                let draws: Vec<f32> =
                    (0..matrix.numel()).map(|_| random.random_range(-bound..bound)).collect();
                matrix.copy_(&Tensor::from_slice(&draws).view_as(&matrix));
            }
        }
        adapter
    }

    pub fn zeros(config: &ModelConfig, runtime: Runtime, settings: LoraSettings) -> Self {
        let values = Tensor::zeros([settings.parameters(config)], (Kind::Float, runtime.device));
        Self { settings, config: config.clone(), runtime, values }
    }

    pub(crate) fn scale(&self) -> f64 {
        f64::from(self.settings.alpha) / f64::from(self.settings.rank)
    }

    /// Whether every `B` is zero, as before the first update.
    pub fn changes_nothing(&self) -> bool {
        let mut ups =
            self.matrices(&self.values).into_iter().filter(|(name, _)| !name.ends_with(LORA_A));
        ups.all(|(_, matrix)| matrix.count_nonzero(None).int64_value(&[]) == 0)
    }

    pub fn settings(&self) -> LoraSettings {
        self.settings
    }

    /// The flat buffer, which an optimiser updates in place.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Views of the values, or of a gradient for them, as matrices under peft's names.
    pub fn matrices(&self, flat: &Tensor) -> Vec<(String, Tensor)> {
        let mut start = 0;
        let view = |(name, [rows, columns]): (String, [i64; 2])| {
            start += rows * columns;
            (name, flat.narrow(0, start - rows * columns, rows * columns).view([rows, columns]))
        };
        shapes(&self.config, self.settings).into_iter().map(view).collect()
    }

    /// The same on other memory.
    pub(crate) fn copy(&self) -> Self {
        Self { config: self.config.clone(), values: self.values.copy(), ..*self }
    }
}

/// The matrices under peft's names, in the buffer's order.
fn shapes(config: &ModelConfig, settings: LoraSettings) -> Vec<(String, [i64; 2])> {
    let rank = i64::from(settings.rank);
    let with_rank = |(name, [rows, columns]): (String, [i64; 2])| match name.ends_with(LORA_A) {
        true => (name, [rows * rank, columns]),
        false => (name, [rows, columns * rank]),
    };
    config.adapter_matrices().into_iter().map(with_rank).collect()
}
