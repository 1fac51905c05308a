use std::path::Path;

use anyhow::Result;
use tch::Tensor;

use crate::adapter::LowRank;
use crate::attention::KeysValues;
use crate::config::ModelConfig;
use crate::linear::Linear;
use crate::rope::Rope;
use crate::runtime::Runtime;
use crate::weights::TensorFiles;

/// A frozen Qwen3 or Llama model.
pub struct Decoder {
    pub(crate) config: ModelConfig,
    pub(crate) runtime: Runtime,
    embed_tokens: Tensor,
    pub(crate) layers: Vec<Layer>,
    norm: Tensor,
    pub(crate) lm_head: Tensor,
}

pub(crate) struct Layer {
    input_layernorm: Tensor,
    post_attention_layernorm: Tensor,
    /// Qwen3 only.
    q_norm: Option<Tensor>,
    k_norm: Option<Tensor>,
    /// Stacked as [`ModelConfig::projections`] groups them.
    linear: Vec<Linear>,
}

impl Decoder {
    /// Loads a model from a folder in transformers' layout.
    pub fn load(folder: &Path, runtime: Runtime) -> Result<Self> {
        Self::load_as(folder, ModelConfig::load(folder)?, runtime)
    }

    /// The same, for the folder's config after [`ModelConfig::varied`].
    pub fn load_as(folder: &Path, config: ModelConfig, runtime: Runtime) -> Result<Self> {
        let files = TensorFiles::of_model(folder)?;
        let read = |name: &str, shape: &[i64]| -> Result<Tensor> {
            let mut tensor = Tensor::f_empty(shape, runtime.options())?;
            files.read_into(&format!("{name}.weight"), &mut tensor)?;
            Ok(tensor)
        };
        let layer = |index: i64| -> Result<Layer> {
            let layer = format!("model.layers.{index}");
            let norm = |name: &str| read(&format!("{layer}.{name}"), &[config.hidden_size]);
            let head_norm = |name: &str| {
                let read = || read(&format!("{layer}.self_attn.{name}"), &[config.head_dim]);
                config.has_head_norms().then(read).transpose()
            };
            let linear = config.projections().map(|(inputs, parts)| {
                Linear::load(&files, &layer, (inputs, &parts), config.quantization, runtime)
            });
            Ok(Layer {
                input_layernorm: norm("input_layernorm")?,
                post_attention_layernorm: norm("post_attention_layernorm")?,
                q_norm: head_norm("q_norm")?,
                k_norm: head_norm("k_norm")?,
                linear: linear.into_iter().collect::<Result<_>>()?,
            })
        };
        let table = [config.vocab_size, config.hidden_size];
        let embed_tokens = read("model.embed_tokens", &table)?;
        let lm_head = if config.tie_word_embeddings {
            embed_tokens.shallow_clone()
        } else {
            read("lm_head", &table)?
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let norm = read("model.norm", &[config.hidden_size])?;
        Ok(Self { config, runtime, embed_tokens, layers, norm, lm_head })
    }

    /// The model's shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Where it computes.
    pub fn runtime(&self) -> Runtime {
        self.runtime
    }

    /// `[T, hidden]`
    pub(crate) fn embed(&self, ids: impl IntoIterator<Item = u32>) -> Tensor {
        self.embed_tokens.index_select(0, &self.runtime.indices(ids))
    }

    pub(crate) fn rope(&self, positions: impl IntoIterator<Item = usize>) -> Rope {
        Rope::new(&self.config, self.runtime, positions)
    }

    /// One block over `[T, hidden]`. Training and sampling differ only in `attend`, which maps
    /// queries `[T, H, D]` to as much. Also returns the tokens' keys and values.
    pub(crate) fn block(
        &self,
        layer: &Layer,
        lora: Option<&[LowRank]>,
        x: &Tensor,
        rope: &Rope,
        attend: impl FnOnce(&Tensor, &KeysValues) -> Tensor,
    ) -> (Tensor, KeysValues) {
        let linear = |group: usize, x: &Tensor| {
            let base = x.matmul(&layer.linear[group].matrix().tr());
            match lora {
                Some(lora) => lora[group].add_to(base, x),
                None => base,
            }
        };
        let place = |x: &Tensor, norm: &Option<Tensor>| match norm {
            Some(weight) => rope.apply(&self.rms_norm(x, weight)),
            None => rope.apply(x),
        };
        let (heads, groups) = (self.config.num_attention_heads, self.config.num_key_value_heads);

        let qkv = linear(0, &self.rms_norm(x, &layer.input_layernorm))
            .view([-1, heads + 2 * groups, self.config.head_dim])
            .split_with_sizes([heads, groups, groups], 1);
        let own = KeysValues { keys: place(&qkv[1], &layer.k_norm), values: qkv[2].contiguous() };
        let attended = attend(&place(&qkv[0], &layer.q_norm), &own);
        let x = x + linear(1, &attended.flatten(1, 2));

        let gate_up = linear(2, &self.rms_norm(&x, &layer.post_attention_layernorm)).chunk(2, -1);
        (x + linear(3, &(gate_up[0].silu() * &gate_up[1])), own)
    }

    pub(crate) fn final_norm(&self, x: &Tensor) -> Tensor {
        self.rms_norm(x, &self.norm)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        x.rms_norm(weight.size(), Some(weight), self.config.rms_norm_eps)
    }
}
