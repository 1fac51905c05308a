//! The frozen weights of one block, named as in the checkpoint.

use tch::Tensor;

use crate::linear::Linear;

/// The weights of one block.
pub(crate) struct Layer {
    /// `[hidden]`
    pub(crate) input_layernorm: Tensor,
    /// `[hidden]`
    pub(crate) post_attention_layernorm: Tensor,
    /// `[D]`, in Qwen3.
    pub(crate) q_norm: Option<Tensor>,
    /// `[D]`, in Qwen3.
    pub(crate) k_norm: Option<Tensor>,
    /// The biases of `q_proj`, `k_proj` and `v_proj` end to end, in Qwen2.
    pub(crate) qkv_bias: Option<Tensor>,
    /// One matrix for each of [`crate::ModelConfig::projection_groups`].
    pub(crate) linear: Vec<Linear>,
}

impl Layer {
    pub(super) fn shallow_clone(&self) -> Self {
        Self {
            input_layernorm: self.input_layernorm.shallow_clone(),
            post_attention_layernorm: self.post_attention_layernorm.shallow_clone(),
            q_norm: self.q_norm.as_ref().map(Tensor::shallow_clone),
            k_norm: self.k_norm.as_ref().map(Tensor::shallow_clone),
            qkv_bias: self.qkv_bias.as_ref().map(Tensor::shallow_clone),
            linear: self.linear.iter().map(Linear::shallow_clone).collect(),
        }
    }
}
