//! The frozen weights of a native model, named as in the checkpoint, and their loading.

use anyhow::Result;
use arc_ops::{Angles, Norm};
use tch::Tensor;

use super::block::{Block, Hidden, Normed};
use super::layer_weights::Layer;
use super::low_rank::LowRank;
use super::rope::{self, Rotation};
use crate::config::ModelConfig;
use crate::head::Head;
use crate::linear::Linear;
use crate::projections::QKV;
use crate::runtime::Runtime;
use crate::tying::HEAD;
use crate::weights::TensorFiles;

/// A Qwen3, Qwen2 or Llama model without its output layer.
pub(crate) struct NativeModel {
    pub(crate) config: ModelConfig,
    pub(crate) runtime: Runtime,
    /// `[vocabulary, hidden]`
    embed_tokens: Tensor,
    pub(crate) layers: Vec<Layer>,
    /// The final norm's weight, `[hidden]`.
    norm: Tensor,
}

impl NativeModel {
    /// Loads the model and its output layer.
    pub(crate) fn load(
        files: &TensorFiles,
        config: ModelConfig,
        runtime: Runtime,
    ) -> Result<(Self, Head)> {
        let loader = Loader { files, config: &config, runtime };

        let table_shape = [config.vocab_size, config.hidden_size];
        let embed_tokens = loader.weight(files.embedding_name(&config), &table_shape)?;
        let lm_head = if files.is_tied(&config)? {
            embed_tokens.shallow_clone()
        } else {
            loader.weight(HEAD, &table_shape)?
        };

        let mut layers = Vec::new();
        for index in 0..config.num_hidden_layers {
            layers.push(loader.layer(&format!("model.layers.{index}"))?);
        }
        let norm = loader.weight("model.norm", &[config.hidden_size])?;

        Ok((Self { config, runtime, embed_tokens, layers, norm }, Head::new(lm_head, runtime)))
    }

    /// A second handle on the same tensors.
    pub(crate) fn shallow_clone(&self) -> Self {
        Self {
            config: self.config.clone(),
            runtime: self.runtime,
            embed_tokens: self.embed_tokens.shallow_clone(),
            layers: self.layers.iter().map(Layer::shallow_clone).collect(),
            norm: self.norm.shallow_clone(),
        }
    }

    /// `[T, hidden]`
    pub(crate) fn embeddings(&self, ids: impl IntoIterator<Item = u32>) -> Tensor {
        self.embed_tokens.index_select(0, &self.runtime.indices(ids))
    }

    /// RoPE's angles for tokens at those positions.
    pub(crate) fn angles(&self, positions: impl IntoIterator<Item = usize>) -> Angles {
        let Rotation { cos, sin } = rope::rotation(&self.config, self.runtime, positions);
        Angles::new(cos, sin, self.runtime.kind)
    }

    /// `lora` is an adapter as [`LowRank::from_adapter`] arranges it. The block runs without LoRA
    /// if `lora` is empty, or if its entry for this layer is.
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

    /// The last layer's output at `indices`, before and after the final norm: `[N, hidden]` each.
    pub(crate) fn final_states(&self, hidden: Hidden, indices: &Tensor) -> Normed {
        hidden.select(indices).add_and_norm(self.runtime.ops(), self.final_norm())
    }
}

/// Reads a checkpoint's tensors onto the runtime's device, in the runtime's dtype.
struct Loader<'a> {
    files: &'a TensorFiles,
    config: &'a ModelConfig,
    runtime: Runtime,
}

impl Loader<'_> {
    /// `layer` is the block's name in the checkpoint, such as `model.layers.0`.
    fn layer(&self, layer: &str) -> Result<Layer> {
        let linear = self.config.projection_groups().map(|group| {
            Linear::load(self.files, layer, &group, self.config.quantization, self.runtime)
        });
        let norm = |name: &str| self.weight(&format!("{layer}.{name}"), &[self.config.hidden_size]);

        Ok(Layer {
            qkv_bias: self.qkv_bias(layer)?,
            input_layernorm: norm("input_layernorm")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            q_norm: self.head_norm(layer, "q_norm")?,
            k_norm: self.head_norm(layer, "k_norm")?,
            linear: linear.into_iter().collect::<Result<_>>()?,
        })
    }

    fn qkv_bias(&self, layer: &str) -> Result<Option<Tensor>> {
        if !self.config.has_qkv_bias() {
            return Ok(None);
        }

        let mut biases = Vec::new();
        for part in &self.config.projection_groups()[QKV].parts {
            biases.push(self.tensor(&format!("{layer}.{}.bias", part.name), &[part.outputs])?);
        }
        Ok(Some(Tensor::cat(&biases, 0)))
    }

    fn head_norm(&self, layer: &str, name: &str) -> Result<Option<Tensor>> {
        if !self.config.has_head_norms() {
            return Ok(None);
        }
        self.weight(&format!("{layer}.self_attn.{name}"), &[self.config.head_dim]).map(Some)
    }

    fn weight(&self, module: &str, shape: &[i64]) -> Result<Tensor> {
        self.tensor(&format!("{module}.weight"), shape)
    }

    fn tensor(&self, name: &str, shape: &[i64]) -> Result<Tensor> {
        let mut tensor = Tensor::f_empty(shape, self.runtime.options())?;
        self.files.read_into(name, &mut tensor)?;
        Ok(tensor)
    }
}
