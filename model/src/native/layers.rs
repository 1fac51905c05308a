use anyhow::Result;
use arc_ops::{Angles, Norm};
use tch::Tensor;

use super::block::{Block, Hidden, Layer};
use super::low_rank::LowRank;
use super::rope;
use crate::config::ModelConfig;
use crate::head::Head;
use crate::linear::Linear;
use crate::runtime::Runtime;
use crate::tying::HEAD;
use crate::weights::TensorFiles;

/// The frozen layers of a Qwen3, Qwen2 or Llama model.
pub(crate) struct Native {
    pub(crate) config: ModelConfig,
    pub(crate) runtime: Runtime,
    embed_tokens: Tensor,
    pub(crate) layers: Vec<Layer>,
    norm: Tensor,
}

impl Native {
    pub(crate) fn load(
        files: &TensorFiles,
        config: ModelConfig,
        runtime: Runtime,
    ) -> Result<(Self, Head)> {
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
                Linear::load(files, &layer, (inputs, &parts), config.quantization, runtime)
            });
            let bias = |(part, outputs): &(&str, i64)| {
                let mut bias = Tensor::f_empty([*outputs], runtime.options())?;
                files.read_into(&format!("{layer}.{part}.bias"), &mut bias).map(|()| bias)
            };
            let [(_, qkv), ..] = config.projections();
            let biases = || qkv.iter().map(bias).collect::<Result<Vec<_>>>();
            let biases = config.has_qkv_bias().then(biases).transpose()?;
            Ok(Layer {
                qkv_bias: biases.map(|parts| Tensor::cat(&parts, 0)),
                input_layernorm: norm("input_layernorm")?,
                post_attention_layernorm: norm("post_attention_layernorm")?,
                head_norms: head_norm("q_norm")?.zip(head_norm("k_norm")?).map(Into::into),
                linear: linear.into_iter().collect::<Result<_>>()?,
            })
        };
        let table = [config.vocab_size, config.hidden_size];
        let embed_tokens = read(files.embedding_name(&config), &table)?;
        let lm_head = if files.is_tied(&config)? {
            embed_tokens.shallow_clone()
        } else {
            read(HEAD, &table)?
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let norm = read("model.norm", &[config.hidden_size])?;
        Ok((Self { config, runtime, embed_tokens, layers, norm }, Head::new(lm_head, runtime)))
    }

    /// The same model, on the same tensors.
    pub(crate) fn shallow_clone(&self) -> Self {
        let layer = |layer: &Layer| Layer {
            input_layernorm: layer.input_layernorm.shallow_clone(),
            post_attention_layernorm: layer.post_attention_layernorm.shallow_clone(),
            head_norms: layer
                .head_norms
                .as_ref()
                .map(|both| both.each_ref().map(Tensor::shallow_clone)),
            qkv_bias: layer.qkv_bias.as_ref().map(Tensor::shallow_clone),
            linear: layer.linear.iter().map(Linear::shallow_clone).collect(),
        };
        Self {
            config: self.config.clone(),
            runtime: self.runtime,
            embed_tokens: self.embed_tokens.shallow_clone(),
            layers: self.layers.iter().map(layer).collect(),
            norm: self.norm.shallow_clone(),
        }
    }

    pub(crate) fn embed(&self, ids: impl IntoIterator<Item = u32>) -> Hidden {
        Hidden::new(self.embeddings(ids))
    }

    pub(crate) fn embeddings(&self, ids: impl IntoIterator<Item = u32>) -> Tensor {
        self.embed_tokens.index_select(0, &self.runtime.indices(ids))
    }

    pub(crate) fn angles(&self, positions: impl IntoIterator<Item = usize>) -> Angles {
        let [cos, sin] = rope::cos_and_sin(&self.config, self.runtime, positions);
        Angles::new(cos, sin, self.runtime.kind)
    }

    /// `lora` is an adapter as [`LowRank::of`] arranges it. It, or a layer of it, may be empty.
    pub(crate) fn block<'a>(
        &'a self,
        layer: usize,
        lora: &'a [Vec<LowRank>],
        angles: &'a Angles,
    ) -> Block<'a> {
        let lora = lora.get(layer).map(Vec::as_slice).filter(|updates| !updates.is_empty());
        Block {
            ops: self.runtime.ops(),
            config: &self.config,
            layer: &self.layers[layer],
            lora,
            angles,
        }
    }

    pub(crate) fn final_norm(&self) -> Norm<'_> {
        Norm { weight: &self.norm, eps: self.config.rms_norm_eps }
    }

    /// The last layer's states at those places, and their final norm.
    pub(crate) fn final_states(&self, hidden: Hidden, places: &Tensor) -> (Tensor, Tensor) {
        hidden.select(places).normed(self.runtime.ops(), self.final_norm())
    }
}
