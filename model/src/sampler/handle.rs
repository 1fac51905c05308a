//! The engine, as the threads that play episodes see it.

use std::sync::mpsc::Sender;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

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
    /// Each id's log-probability in the distribution that it was drawn from. At a temperature of
    /// 0, that is the whole one at 1.
    pub logprobs: Vec<f32>,
}

pub(super) enum Message {
    Request(Request, Sender<Completion>),
    Close(usize),
}

impl Message {
    pub(super) fn slot(&self) -> usize {
        match self {
            Self::Request(Request { slot, .. }, _) | Self::Close(slot) => *slot,
        }
    }
}

/// A model that is being served. Any thread may use it.
pub struct Sampler {
    pub(super) slots: usize,
    pub(super) max_tokens: usize,
    pub(super) messages: Sender<Message>,
}

impl Sampler {
    /// Has the completion sent to `reply`, which is dropped instead if the sampler fails. If the
    /// serving ends first, the completion has the ids so far, which may be none.
    pub fn submit(&self, request: Request, reply: Sender<Completion>) -> Result<()> {
        let Request { slot, ids, max_tokens, .. } = &request;
        ensure!(!ids.is_empty() && *max_tokens > 0, "nothing to continue, or no room to");
        let fits = *slot < self.slots && ids.len().saturating_add(*max_tokens) <= self.max_tokens;
        ensure!(fits, "the request does not fit the cache");
        let _ = self.messages.send(Message::Request(request, reply));
        Ok(())
    }

    /// Says that the episode in `slot` is over, and that no request is to be expected for it.
    pub fn close(&self, slot: usize) {
        if slot < self.slots {
            let _ = self.messages.send(Message::Close(slot));
        }
    }
}
