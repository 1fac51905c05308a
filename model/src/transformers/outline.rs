//! What transformers can tell about a model from its config alone, without the weights.
//! `arc_train/backbone/outline.py` computes it.

use serde::Deserialize;
use serde_json::{Map, Value};

/// A matrix's name in peft, and its `[rows, columns]`.
pub(crate) type NamedShape = (String, [i64; 2]);

/// Every size is a count of numbers, and not of bytes.
#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct Outline {
    /// The parameters of the text decoder and the output layer.
    pub(crate) parameters: i64,
    /// The parameters of the output layer, which is never sharded.
    pub(crate) head_parameters: i64,
    /// The parameters of the largest block.
    pub(crate) block_parameters: i64,
    /// The weights of all blocks that one token is multiplied by. A mixture of experts has more.
    pub(crate) active_parameters: i64,
    /// The number of layers that are not recurrent.
    pub(crate) attention_layers: i64,
    /// What autograd saves for one token in the largest block.
    pub(crate) saved_per_token: i64,
    /// The matrices of an adapter of rank 1.
    pub(crate) matrices: Vec<NamedShape>,
    /// The keys of peft's config that choose the layers.
    pub(crate) peft_targets: Map<String, Value>,
    /// Whether the native backend lacks the architecture.
    #[serde(skip)]
    pub(crate) is_foreign: bool,
}
