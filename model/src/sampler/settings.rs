//! The sampler's settings.

use serde::{Deserialize, Serialize};

use super::truncation::Truncation;

const MAX_STOP_IDS: usize = 4;

/// The tokens that end a turn. If there are fewer, they are repeated to fill the array.
pub(super) type StopIds = [u32; MAX_STOP_IDS];

/// How an [`crate::Engine`] samples.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EngineSettings {
    /// The most sequences at once.
    pub slots: usize,
    /// The length that a sequence can reach, with its prompt.
    pub max_tokens: usize,
    /// The KV cache's capacity. The cache always holds at least one sequence of `max_tokens`.
    pub cache_tokens: usize,
    /// A temperature of 0 is greedy decoding.
    pub temperature: f64,
    pub truncation: Truncation,
    pub(super) stop_ids: StopIds,
    /// Sample from a copy of the weights, laid out for few rows and with the adapter merged in.
    pub copy_weights: bool,
    /// For speculative decoding, the most tokens to draft from a sequence's context in one step.
    pub draft_tokens: usize,
    /// Replay small steps as CUDA graphs, where the runtime can.
    pub graphs: bool,
    /// See [`Sampling::lockstep`].
    pub lockstep: bool,
}

impl EngineSettings {
    /// Temperature 1 and the whole distribution, with room for every slot's longest sequence.
    pub fn new(slots: usize, max_tokens: usize, stop_id: u32) -> Self {
        Self {
            slots,
            max_tokens,
            cache_tokens: usize::MAX,
            temperature: 1.0,
            truncation: Truncation::default(),
            stop_ids: [stop_id; MAX_STOP_IDS],
            copy_weights: false,
            draft_tokens: 0,
            graphs: true,
            lockstep: false,
        }
    }

    /// Replaces the stop token by up to four tokens, any of which ends a turn.
    pub fn with_stop_ids(self, ids: &[u32]) -> Self {
        assert!((1..=MAX_STOP_IDS).contains(&ids.len()), "a turn has one to four stop tokens");
        Self { stop_ids: std::array::from_fn(|index| ids[index % ids.len()]), ..self }
    }
}

/// How [`crate::Decoder::serve`] samples.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// How many sequences the KV cache has room for.
    pub slots: usize,
    /// The length that a sequence can reach, with its prompt.
    pub max_tokens: usize,
    /// A temperature of 0 is greedy decoding.
    pub temperature: f64,
    /// The token that ends a turn.
    pub stop_id: u32,
    /// Free memory beside the cache. On a CPU it may hold a copy of the weights, with the adapter
    /// merged in.
    pub spare_bytes: u64,
    /// Compute only while every slot has a request or has been closed. Rounding depends on what is
    /// in a batch, and lockstep keeps the batches from depending on when requests arrive.
    pub lockstep: bool,
}
