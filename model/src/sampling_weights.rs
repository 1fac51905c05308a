//! The sampler's own copy of the weights, with the adapter added in. A step then has a third of
//! the products, and on a CPU with kernels they are laid out for those.

use tch::Kind;

use crate::adapter::Adapter;
use crate::block::Layer;
use crate::decoder::Decoder;
use crate::linear::Linear;
use crate::low_rank::LowRank;
use crate::memory::Footprint;
use crate::pack::Row;

const PROBE_TOKENS: usize = 96;
/// The mean difference in log-probability that adding may cause. In bf16, any change in the order
/// of rounding causes about 0.05.
const MOST_GAP: f64 = 0.1;

impl Decoder {
    /// The copy, if one is of use and fits in `room` bytes, and what is left to apply of the
    /// adapter. That is all of it, if adding it in changes the log-probabilities of `probe`.
    pub(crate) fn for_sampling(
        &self,
        adapter: Option<&Adapter>,
        room: u64,
        probe: &[u32],
    ) -> (Option<Self>, Vec<Vec<LowRank>>) {
        let lora = adapter.map(Adapter::arranged).unwrap_or_default();
        if !(Footprint { config: &self.config, runtime: self.runtime }).has_room_for_copy(room) {
            return (None, lora);
        }
        let ids = &probe[probe.len().saturating_sub(PROBE_TOKENS)..];
        if adapter.is_some() && ids.len() > 1 {
            let (merged, rows) =
                (self.copy(&lora), [Row { ids, targets: (1..ids.len()).collect() }]);
            let gap = (merged.logprobs(None, &rows) - self.logprobs(adapter, &rows)).abs();
            if gap.mean(Kind::Float).double_value(&[]) <= MOST_GAP {
                return (Some(merged), Vec::new());
            }
        }
        // Without another layout, this shares its tensors with the original.
        (Some(self.copy(&[])), lora)
    }

    fn copy(&self, lora: &[Vec<LowRank>]) -> Self {
        let ops = self.runtime.ops();
        let layer = |(index, layer): (usize, &Layer)| {
            let linear = layer.linear.iter().enumerate().map(|(product, linear)| {
                let matrix = linear.matrix(ops);
                let merged = lora.get(index).map(|lora| lora[product].added_to(&matrix));
                Linear::for_few_rows(ops, merged.unwrap_or(matrix))
            });
            let norms = layer.head_norms.as_ref();
            Layer {
                input_layernorm: layer.input_layernorm.shallow_clone(),
                post_attention_layernorm: layer.post_attention_layernorm.shallow_clone(),
                head_norms: norms.map(|both| both.each_ref().map(|x| x.shallow_clone())),
                linear: linear.collect(),
            }
        };
        Self {
            config: self.config.clone(),
            runtime: self.runtime,
            embed_tokens: self.embed_tokens.shallow_clone(),
            layers: self.layers.iter().enumerate().map(layer).collect(),
            norm: self.norm.shallow_clone(),
            lm_head: Linear::for_few_rows(ops, self.lm_head.matrix(ops)),
        }
    }
}
