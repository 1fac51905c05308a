//! The engine, as the threads that run rollouts see it: requests go in, and completions come back.

use std::sync::mpsc::Sender;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Asks for one completion.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// The episode's slot, which keeps the context's keys and values for the episode's next
    /// request. A slot takes one request at a time.
    pub slot: usize,
    /// The seed and the context's length together decide the random draws.
    pub seed: u64,
    /// The whole context.
    pub ids: Vec<u32>,
    /// The completion ends after this many tokens, unless a stop token comes first.
    pub max_tokens: usize,
    /// When the KV cache is full, the episodes with the lowest numbers go on. Among equal numbers,
    /// the episode that the engine saw first does.
    pub priority: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Completion {
    pub slot: usize,
    /// The sampled tokens. If a stop token ended the completion, it is the last of them.
    pub ids: Vec<u32>,
    /// Each token's log-probability in the distribution that it was drawn from. Greedy decoding
    /// reports the untruncated distribution at temperature 1.
    pub logprobs: Vec<f32>,
}

/// What a [`Sampler`] sends to its engine.
pub(super) enum Message {
    Request(Request, Sender<Completion>),
    /// The episode in that slot is over.
    Close(usize),
}

impl Message {
    pub(super) fn slot(&self) -> usize {
        match self {
            Self::Request(request, _) => request.slot,
            Self::Close(slot) => *slot,
        }
    }
}

/// A handle on a model that is being served. Any thread may use it.
pub struct Sampler {
    pub(super) slots: usize,
    pub(super) max_tokens: usize,
    pub(super) messages: Sender<Message>,
}

impl Sampler {
    /// Queues a request. Its completion is sent to `reply`, or `reply` is dropped if the sampler
    /// fails. If the serving ends first, the completion has the tokens so far, which may be none.
    pub fn submit(&self, request: Request, reply: Sender<Completion>) -> Result<()> {
        let Request { slot, ids, max_tokens, .. } = &request;
        ensure!(!ids.is_empty(), "the request has no tokens to continue");
        ensure!(*max_tokens > 0, "the request allows no new tokens");
        ensure!(
            *slot < self.slots,
            "the request is for slot {slot}, but the sampler has {} slots",
            self.slots
        );
        let length = ids.len().saturating_add(*max_tokens);
        ensure!(
            length <= self.max_tokens,
            "the request does not fit the cache: it may reach {length} tokens, and the limit is {}",
            self.max_tokens
        );

        let _ = self.messages.send(Message::Request(request, reply));
        Ok(())
    }

    /// Says that the episode in `slot` is over, so that the engine expects no further request for
    /// it.
    pub fn close(&self, slot: usize) {
        if slot < self.slots {
            let _ = self.messages.send(Message::Close(slot));
        }
    }
}
