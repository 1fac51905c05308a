use serde::Deserialize;
use serde_json::{Map, Value};

/// What transformers says of a model from its config alone. Sizes are counts of numbers.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct Outline {
    /// Of the text decoder and the output layer.
    pub(crate) parameters: i64,
    /// The output layer's, which every rank holds whole.
    pub(crate) head_parameters: i64,
    /// Those of the largest block.
    pub(crate) block_parameters: i64,
    /// The weights of all blocks that one token is multiplied by.
    pub(crate) active_parameters: i64,
    pub(crate) attention_layers: i64,
    /// What autograd saves for one token in the largest block.
    pub(crate) saved_per_token: i64,
    /// An adapter's matrices at rank 1, under peft's names.
    pub(crate) matrices: Vec<(String, [i64; 2])>,
    /// The keys of peft's config that choose the layers.
    pub(crate) peft_targets: Map<String, Value>,
    /// The native decoder lacks the architecture.
    #[serde(skip)]
    pub(crate) is_foreign: bool,
}
