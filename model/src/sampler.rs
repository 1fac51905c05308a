//! The built-in sampler, as the threads that play episodes see it.

use std::collections::BTreeSet;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::adapter::Adapter;
use crate::decoder::Decoder;
use crate::engine::{Engine, Request};

/// How to sample. There is no top-k or top-p: they would bias the policy gradient.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// How many sequences can be open at once.
    pub slots: usize,
    /// The length that a sequence can reach.
    pub max_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// The token that ends a completion.
    pub stop_id: u32,
}

/// Sampled tokens.
#[derive(Clone, Debug, Default)]
pub struct Completion {
    /// The ids. The stop token is the last, if it came.
    pub ids: Vec<u32>,
    /// Each id's log-probability at the sampling temperature (at 1, if that is 0).
    pub logprobs: Vec<f32>,
}

/// A model that is being served. Any thread may use it.
pub struct Sampler {
    sampling: Sampling,
    requests: Sender<Request>,
    free: Mutex<BTreeSet<usize>>,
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
        let (requests, received) = channel();
        let sampler =
            Sampler { sampling, requests, free: Mutex::new((0..sampling.slots).collect()) };
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || work(&sampler));
            let served = engine.serve(received);
            let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            served.and(result)
        })
    }
}

impl Sampler {
    /// How many sequences can be open at once.
    pub fn slots(&self) -> usize {
        self.sampling.slots
    }

    /// Opens a sequence whose random draws depend on `seed` alone.
    pub fn open(&self, seed: u64) -> Result<Sequence<'_>> {
        let slot = self.free.lock().unwrap_or_else(PoisonError::into_inner).pop_first();
        let slot = slot.context("more sequences were opened than the sampler has slots")?;
        Ok(Sequence { sampler: self, slot, seed })
    }
}

/// One growing context. Its keys and values stay cached between calls.
pub struct Sequence<'a> {
    sampler: &'a Sampler,
    slot: usize,
    seed: u64,
}

impl Sequence<'_> {
    /// Continues `context` until the stop token, or for `max_tokens`.
    pub fn complete(&mut self, context: &[u32], max_tokens: usize) -> Result<Completion> {
        ensure!(!context.is_empty() && max_tokens > 0, "nothing to continue, or no room to");
        ensure!(
            context.len() + max_tokens <= self.sampler.sampling.max_tokens,
            "the cache is too short"
        );
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(context.len() as u64);
        let (reply, replied) = channel();
        let (ids, completion) = (context.to_vec(), Completion::default());
        let request = Request { slot: self.slot, ids, max_tokens, random, completion, reply };
        let _ = self.sampler.requests.send(request);
        replied.recv().map_err(|_| anyhow!("the sampler has stopped"))
    }
}

impl Drop for Sequence<'_> {
    fn drop(&mut self) {
        self.sampler.free.lock().unwrap_or_else(PoisonError::into_inner).insert(self.slot);
    }
}
