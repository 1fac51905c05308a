use serde::{Deserialize, Serialize};

use super::truncation::Truncation;

/// How an [`crate::Engine`] samples.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EngineSettings {
    /// The most sequences at once.
    pub slots: usize,
    /// The length that a sequence can reach.
    pub max_tokens: usize,
    /// The KV cache's capacity. It holds at least one sequence of `max_tokens`.
    pub cache_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    pub truncation: Truncation,
    /// Each ends a turn. Fewer are repeated to fill it.
    pub(super) stop_ids: [u32; 4],
    /// Sample from a copy of the weights, laid out for few rows and with the adapter merged in.
    pub copy_weights: bool,
    /// The most tokens to draft from a sequence's context in one step.
    pub draft_tokens: usize,
    /// Replay small steps as CUDA graphs, where the runtime can.
    pub graphs: bool,
    /// As [`Sampling::lockstep`].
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
            stop_ids: [stop_id; 4],
            copy_weights: false,
            draft_tokens: 0,
            graphs: true,
            lockstep: false,
        }
    }

    /// The same, where any of up to four tokens ends a turn.
    pub fn with_stop_ids(self, ids: &[u32]) -> Self {
        assert!((1..=4).contains(&ids.len()), "a turn has one to four stop tokens");
        Self { stop_ids: std::array::from_fn(|index| ids[index % ids.len()]), ..self }
    }
}

/// How [`crate::Decoder::serve`] samples.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// How many sequences the cache has room for.
    pub slots: usize,
    /// The length that a sequence can reach.
    pub max_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    pub stop_id: u32,
    /// Memory beside the cache. On a CPU it may hold a copy of the weights with the adapter in it.
    pub spare_bytes: u64,
    /// Compute only while every slot has a request or has been closed. Rounding depends on what
    /// is in a batch, and this keeps that from depending on time.
    pub lockstep: bool,
}
