//! The built-in sampler, as the threads that play episodes see it.

use std::sync::mpsc::{Sender, channel};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::adapter::Adapter;
use crate::decoder::Decoder;
use crate::engine::{Engine, Message};

/// How to sample. There is no top-k or top-p: they would bias the policy gradient.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// How many sequences the cache has room for.
    pub slots: usize,
    /// The length that a sequence can reach.
    pub max_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// The token that ends a completion.
    pub stop_id: u32,
    /// Memory beside the cache. If that holds a copy of the weights, the adapter is added into one.
    pub spare_bytes: u64,
    /// Compute only while every slot has a request or has been closed. Rounding depends on what
    /// is in a batch, and this keeps that from depending on time.
    pub lockstep: bool,
}

/// A context to continue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Keeps the context's keys and values for its next request. It takes one request at a time.
    pub slot: usize,
    /// With the context's length, this decides the random draws.
    pub seed: u64,
    /// The context.
    pub ids: Vec<u32>,
    /// The completion ends after so many, if the stop token has not come.
    pub max_tokens: usize,
}

/// Sampled tokens.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Completion {
    /// The request's.
    pub slot: usize,
    /// The ids. The stop token is the last, if it came.
    pub ids: Vec<u32>,
    /// Each id's log-probability at the sampling temperature (at 1, if that is 0).
    pub logprobs: Vec<f32>,
}

/// A model that is being served. Any thread may use it.
pub struct Sampler {
    sampling: Sampling,
    messages: Sender<Message>,
}

impl Decoder {
    /// Runs `work` on another thread, and samples for it on this one until it returns.
    /// The cache lives only that long, so its memory is free for training afterwards.
    pub fn serve<T: Send>(
        &self,
        adapter: Option<&Adapter>,
        sampling: Sampling,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        let engine = Engine::new(self, adapter, sampling)?;
        let (messages, received) = channel();
        let sampler = Sampler { sampling, messages };
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || work(&sampler));
            let served = engine.serve(received);
            let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            served.and(result)
        })
    }
}

impl Sampler {
    /// Has the completion sent to `reply`, which is dropped instead if the sampler stops.
    pub fn submit(&self, request: Request, reply: Sender<Completion>) -> Result<()> {
        let Request { slot, ids, max_tokens, .. } = &request;
        ensure!(!ids.is_empty() && *max_tokens > 0, "nothing to continue, or no room to");
        let fits =
            *slot < self.sampling.slots && ids.len() + max_tokens <= self.sampling.max_tokens;
        ensure!(fits, "the request does not fit the cache");
        let _ = self.messages.send(Message::Request(request, reply));
        Ok(())
    }

    /// Says that no request is to be expected for `slot`.
    pub fn close(&self, slot: usize) {
        let _ = self.messages.send(Message::Close(slot));
    }
}
