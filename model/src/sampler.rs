//! The built-in sampler, as the threads that play episodes see it.

use std::sync::mpsc::{Sender, channel};

use anyhow::{Result, ensure};

use crate::adapter::Adapter;
use crate::decoder::Decoder;
use crate::engine::{Engine, Message};
use crate::sampling::{Completion, Request, Sampling};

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
