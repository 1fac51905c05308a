use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Kind, Tensor};

use crate::config::{ModelConfig, Projection};
use crate::decoder::Decoder;
use crate::low_rank::LowRank;
use crate::runtime::Runtime;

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
        let per_layer: i64 = shapes(config, self).iter().map(|(_, [r, c])| r * c).sum();
        config.num_hidden_layers * per_layer
    }
}

/// LoRA on every linear layer of the blocks, in one flat fp32 buffer.
///
/// Layer follows layer. Within one, each group of projections has its `A`s and then its `B`s.
/// Gradients and the optimiser's stored state have the same order, so it cannot change.
pub struct Adapter {
    pub(crate) settings: LoraSettings,
    pub(crate) config: ModelConfig,
    runtime: Runtime,
    values: Tensor,
}

impl Adapter {
    /// An adapter that changes nothing yet. As in peft, `A` is uniform within `1 / sqrt(inputs)`
    /// and `B` is zero.
    pub fn new(decoder: &Decoder, settings: LoraSettings, seed: u64) -> Self {
        let adapter = Self::zeros(&decoder.config, decoder.runtime, settings);
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        for (name, mut matrix) in adapter.matrices(&adapter.values) {
            if name.ends_with("lora_A.weight") {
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

    pub fn settings(&self) -> LoraSettings {
        self.settings
    }

    /// The flat buffer, which an optimiser updates in place.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Views of the values, or of a gradient for them, as matrices under peft's names.
    pub fn matrices(&self, flat: &Tensor) -> Vec<(String, Tensor)> {
        let shapes = shapes(&self.config, self.settings);
        let mut start = 0;
        let mut matrices = Vec::new();
        for layer in 0..self.config.num_hidden_layers {
            for (name, [rows, columns]) in &shapes {
                let name = format!("base_model.model.model.layers.{layer}.{name}.weight");
                matrices
                    .push((name, flat.narrow(0, start, rows * columns).view([*rows, *columns])));
                start += rows * columns;
            }
        }
        matrices
    }

    /// One layer's values, or their gradient, as a flat view for each group of projections.
    pub(crate) fn by_product(&self, flat: &Tensor, layer: usize) -> Vec<Tensor> {
        let sizes = self.config.projections().map(|(inputs, parts)| {
            i64::from(self.settings.rank)
                * parts.iter().map(|(_, outputs)| inputs + outputs).sum::<i64>()
        });
        flat.view([self.config.num_hidden_layers, -1]).get(layer as i64).split_with_sizes(sizes, 0)
    }

    /// Each layer's updates in the model's number type.
    pub(crate) fn arranged(&self) -> Vec<Vec<LowRank>> {
        let (rank, scale) = (i64::from(self.settings.rank), self.scale());
        let arrange = |(values, (inputs, parts)): (Tensor, (i64, Vec<Projection>))| {
            let parts: Vec<i64> = parts.iter().map(|(_, outputs)| *outputs).collect();
            let halves = values.tensor_split_indices([parts.len() as i64 * rank * inputs], 0);
            let up =
                Tensor::block_diag(&halves[1].view([-1, rank]).split_with_sizes(&parts, 0)) * scale;
            let [down, up] =
                [halves[0].view([-1, inputs]), up].map(|x| x.to_kind(self.runtime.kind));
            LowRank { down, up, parts, scale }
        };
        let layer = |layer| {
            let products = self.by_product(&self.values, layer).into_iter();
            products.zip(self.config.projections()).map(arrange).collect()
        };
        (0..self.config.num_hidden_layers as usize).map(layer).collect()
    }
}

/// The matrices of one layer, in the buffer's order.
fn shapes(config: &ModelConfig, settings: LoraSettings) -> Vec<(String, [i64; 2])> {
    let rank = i64::from(settings.rank);
    let mut shapes = Vec::new();
    for (inputs, parts) in config.projections() {
        shapes.extend(parts.iter().map(|(name, _)| (format!("{name}.lora_A"), [rank, inputs])));
        shapes.extend(parts.iter().map(|(name, size)| (format!("{name}.lora_B"), [*size, rank])));
    }
    shapes
}
