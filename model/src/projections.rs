//! The seven linear layers of a Llama-style block. Layers that read the same input are grouped, and
//! the native backend runs each group as one matrix multiplication.

use crate::config::ModelConfig;

// The indices of the groups in [`ModelConfig::projection_groups`].
pub(crate) const QKV: usize = 0;
pub(crate) const OUTPUT: usize = 1;
pub(crate) const GATE_UP: usize = 2;
pub(crate) const DOWN: usize = 3;

/// One linear layer of a block.
#[derive(Clone, Copy)]
pub(crate) struct Projection {
    /// The layer's name within its block in a checkpoint, such as `self_attn.q_proj`.
    pub(crate) name: &'static str,
    pub(crate) outputs: i64,
}

/// Projections of the same input. Their weights are stacked into one `[outputs, inputs]` matrix.
pub(crate) struct ProjectionGroup {
    pub(crate) inputs: i64,
    pub(crate) parts: Vec<Projection>,
}

impl ProjectionGroup {
    /// The outputs of all parts together.
    pub(crate) fn outputs(&self) -> i64 {
        self.parts.iter().map(|part| part.outputs).sum()
    }

    /// The number of weights in the stacked matrix.
    pub(crate) fn weights(&self) -> i64 {
        self.inputs * self.outputs()
    }
}

impl ModelConfig {
    /// A block's projections, in the order that they run.
    pub(crate) fn projection_groups(&self) -> [ProjectionGroup; 4] {
        let hidden = self.hidden_size;
        let inner = self.intermediate_size;
        let queries = self.num_attention_heads * self.head_dim;
        let keys = self.num_key_value_heads * self.head_dim;

        let qkv = vec![
            Projection { name: "self_attn.q_proj", outputs: queries },
            Projection { name: "self_attn.k_proj", outputs: keys },
            Projection { name: "self_attn.v_proj", outputs: keys },
        ];
        let output = vec![Projection { name: "self_attn.o_proj", outputs: hidden }];
        let gate_up = vec![
            Projection { name: "mlp.gate_proj", outputs: inner },
            Projection { name: "mlp.up_proj", outputs: inner },
        ];
        let down = vec![Projection { name: "mlp.down_proj", outputs: hidden }];

        [
            ProjectionGroup { inputs: hidden, parts: qkv },
            ProjectionGroup { inputs: queries, parts: output },
            ProjectionGroup { inputs: hidden, parts: gate_up },
            ProjectionGroup { inputs: inner, parts: down },
        ]
    }

    /// A block's projections, without their grouping.
    pub(crate) fn projections(&self) -> impl Iterator<Item = Projection> {
        self.projection_groups().into_iter().flat_map(|group| group.parts)
    }

    /// The number of frozen parameters.
    pub fn parameters(&self) -> u64 {
        if let Some(outline) = &self.outline {
            return outline.parameters as u64;
        }

        let biases = if self.has_qkv_bias() { self.projection_groups()[QKV].outputs() } else { 0 };
        let head_norms = if self.has_head_norms() { 2 * self.head_dim } else { 0 };
        let layer_norms = 2 * self.hidden_size;
        let per_layer = self.linear_weights_per_layer() + layer_norms + head_norms + biases;

        let table_count = if self.tie_word_embeddings { 1 } else { 2 };
        let tables = table_count * self.vocab_size * self.hidden_size;
        let final_norm = self.hidden_size;

        (self.num_hidden_layers * per_layer + tables + final_norm) as u64
    }

    /// The number of weights in all projections of one block.
    pub(crate) fn linear_weights_per_layer(&self) -> i64 {
        self.projection_groups().iter().map(ProjectionGroup::weights).sum()
    }
}
