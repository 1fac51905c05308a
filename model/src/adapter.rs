use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::config::ModelConfig;
use crate::decoder::Decoder;
use crate::runtime::Runtime;

/// The `[lora]` section of a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoraSettings {
    /// The rank of each update.
    pub rank: u32,
    /// Updates are scaled by `alpha / rank`.
    pub alpha: u32,
}

impl Default for LoraSettings {
    fn default() -> Self {
        Self { rank: 32, alpha: 32 }
    }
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

/// The update of one group of projections.
pub(crate) struct LowRank {
    /// The `A`s stacked and transposed: `[inputs, parts * rank]`.
    down: Tensor,
    /// The scaled `B`s along a diagonal, transposed: `[parts * rank, outputs]`.
    up: Tensor,
}

impl LowRank {
    pub(crate) fn add_to(&self, mut base: Tensor, x: &Tensor) -> Tensor {
        base.addmm_(&x.mm(&self.down), &self.up)
    }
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

    /// Room for an adapter's values.
    pub fn zeros(config: &ModelConfig, runtime: Runtime, settings: LoraSettings) -> Self {
        let values = Tensor::zeros([settings.parameters(config)], (Kind::Float, runtime.device));
        Self { settings, config: config.clone(), runtime, values }
    }

    pub(crate) fn scale(&self) -> f64 {
        f64::from(self.settings.alpha) / f64::from(self.settings.rank)
    }

    /// The rank and scale.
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

    /// One layer's part of the values, or of a gradient for them.
    pub(crate) fn part(&self, flat: &Tensor, layer: usize) -> Tensor {
        flat.view([self.config.num_hidden_layers, -1]).get(layer as i64)
    }

    /// One layer's values in the model's number type, outside any graph.
    pub(crate) fn layer_values(&self, layer: usize) -> Tensor {
        self.part(&self.values, layer).to_kind(self.runtime.kind).detach()
    }

    /// Arranges [`Adapter::layer_values`] for the forward pass. Gradients flow back to them.
    pub(crate) fn arrange(&self, layer_values: &Tensor) -> Vec<LowRank> {
        let rank = i64::from(self.settings.rank);
        let groups = self.config.projections();
        let sizes = groups.iter().flat_map(|(inputs, parts)| {
            let ups = parts.iter().map(|(_, outputs)| outputs * rank);
            [parts.len() as i64 * rank * inputs].into_iter().chain(ups)
        });
        let pieces = layer_values.split_with_sizes(sizes.collect::<Vec<_>>(), 0);
        let mut pieces = pieces.as_slice();
        let mut arranged = Vec::new();
        for (inputs, parts) in groups {
            let group;
            (group, pieces) = pieces.split_at(1 + parts.len());
            let ups: Vec<Tensor> = group[1..].iter().map(|up| up.view([-1, rank])).collect();
            let up = Tensor::block_diag(&ups) * self.scale();
            arranged.push(LowRank { down: group[0].view([-1, inputs]).tr(), up: up.tr() });
        }
        arranged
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
