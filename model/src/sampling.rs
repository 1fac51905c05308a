use serde::{Deserialize, Serialize};

/// The most context tokens in one step. It bounds activations and attention masks.
pub(crate) const CONTEXT_PER_STEP: usize = 512;

/// How to sample. There is no top-k or top-p: they would bias the policy gradient.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// How many sequences the cache has room for.
    pub slots: usize,
    /// The length that a sequence can reach.
    pub max_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    pub stop_id: u32,
    /// Memory beside the cache. If that holds a copy of the weights, the adapter is added into one.
    pub spare_bytes: u64,
    /// Compute only while every slot has a request or has been closed. Rounding depends on what
    /// is in a batch, and this keeps that from depending on time.
    pub lockstep: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Keeps the context's keys and values for its next request. It takes one request at a time.
    pub slot: usize,
    /// With the context's length, this decides the random draws.
    pub seed: u64,
    pub ids: Vec<u32>,
    /// The completion ends after so many, if the stop token has not come.
    pub max_tokens: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Completion {
    pub slot: usize,
    /// The ids. The stop token is the last, if it came.
    pub ids: Vec<u32>,
    /// Each id's log-probability at the sampling temperature (at 1, if that is 0).
    pub logprobs: Vec<f32>,
}
