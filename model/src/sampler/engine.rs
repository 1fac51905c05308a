//! The sampler's loop, on the model's thread. Requests join between steps, so one episode's tool
//! call holds up no other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::Instant;

use anyhow::{Context, Result};
use arc_kernels::PAGE_TOKENS;
use arc_ops::catch_failure;

use super::handle::{Completion, Message, Sampler};
use super::runner::{Runner, draw};
use super::scheduler::{Limits, Scheduler};
use super::settings::{EngineSettings, Sampling};
use super::stats::EngineStats;
use super::weights::Weights;
use crate::adapter::Adapter;
use crate::decoder::Decoder;
use crate::memory::PREFILL_TOKENS;

/// Up to about this many tokens, a step's time is that of reading the weights, and drafts are free.
const DRAFTED_BATCH_ON_GPU: usize = 128;
const DRAFTED_BATCH_ON_CPU: usize = 16;

/// A sampler that lasts a job. Its cache serves each [`Engine::serve`] until the adapter changes.
pub struct Engine<'a> {
    /// It shares its tensors with the trainer's.
    base: Decoder,
    settings: EngineSettings,
    warn: &'a dyn Fn(String),
    published: Option<Weights>,
    /// Allocated when it is first needed.
    cache: Option<(Scheduler, Runner)>,
    stats: EngineStats,
}

impl Decoder {
    /// [`Engine::serve`] with an engine that lasts only this call.
    pub fn serve<T: Send>(
        &self,
        adapter: Option<&Adapter>,
        sampling: Sampling,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        let mut engine = Engine::new(self, sampling.for_engine(self), &drop);
        engine.publish(adapter);
        engine.serve(sampling.slots, work)
    }
}

impl<'a> Engine<'a> {
    /// It allocates nothing yet. `warn` is told of each fallback.
    pub fn new(decoder: &Decoder, settings: EngineSettings, warn: &'a dyn Fn(String)) -> Self {
        let (base, stats) = (decoder.shallow_clone(), EngineStats::default());
        Self { base, settings, warn, published: None, cache: None, stats }
    }

    pub fn settings(&self) -> EngineSettings {
        self.settings
    }

    pub fn stats(&self) -> EngineStats {
        self.stats
    }

    /// Samples from now on with the adapter as it is now, or with the base. No page is kept.
    pub fn publish(&mut self, adapter: Option<&Adapter>) {
        self.clear_cache();
        drop(self.published.take());
        self.published = Some(Weights::new(&self.base, adapter, self.settings.copy_weights));
        self.stats = EngineStats::default();
    }

    /// Gives back all its memory, for training to use, until the next [`Engine::publish`].
    pub fn sleep(&mut self) {
        (self.cache, self.published) = (None, None);
    }

    /// Runs `work` on another thread with so many slots, and samples for it on this one until it
    /// returns.
    pub fn serve<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        self.serve_or_report(slots, work, |_| {})
    }

    /// The same for `work` that would not notice a failure of the sampler. `report` is told of one
    /// before `work` is waited for.
    pub fn serve_or_report<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
        report: impl FnOnce(&anyhow::Error),
    ) -> Result<T> {
        let (messages, received) = channel();
        let (slots, max_tokens) = (slots.min(self.settings.slots), self.settings.max_tokens);
        let sampler = Sampler { slots, max_tokens, messages };
        self.allocate()?;
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || work(&sampler));
            let served = catch_failure(|| self.run(slots, received)).inspect_err(report);
            match (&served, &mut self.cache) {
                (Ok(()), Some((scheduler, _))) => scheduler.close_all(),
                _ => self.cache = None,
            }
            let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            served.and(result)
        })
    }

    /// Serves until the sender is gone.
    fn run(&mut self, slots: usize, messages: Receiver<Message>) -> Result<()> {
        // By slot, so that the order of their coming changes nothing.
        let mut arrived = BTreeMap::<usize, Vec<Message>>::new();
        let mut replies = HashMap::new();
        // The open slots that have no request.
        let mut silent: BTreeSet<usize> = (0..slots).collect();
        loop {
            let is_idle = arrived.is_empty() && self.scheduler()?.is_idle();
            let message = match is_idle || (self.settings.lockstep && !silent.is_empty()) {
                true => messages.recv().map_err(TryRecvError::from),
                false => messages.try_recv(),
            };
            match message {
                Ok(message) => {
                    silent.remove(&message.slot());
                    arrived.entry(message.slot()).or_default().push(message);
                }
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) => {
                    for message in std::mem::take(&mut arrived).into_values().flatten() {
                        match message {
                            Message::Close(slot) => self.scheduler()?.close(slot),
                            Message::Request(request, reply) => {
                                replies.insert(request.slot, reply);
                                self.scheduler()?.submit(request);
                            }
                        }
                    }
                    for completion in self.step()? {
                        silent.insert(completion.slot);
                        replies.remove(&completion.slot).map(|reply| reply.send(completion));
                    }
                }
            }
        }
    }

    fn step(&mut self) -> Result<Vec<Completion>> {
        let Self { published: Some(weights), cache: Some((scheduler, runner)), stats, .. } = self
        else {
            anyhow::bail!("no adapter has been published to the sampler");
        };
        if scheduler.is_idle() {
            return Ok(Vec::new());
        }
        let (started, before) = (Instant::now(), stats.sampled_tokens);
        let step = scheduler.schedule(stats);
        let normed = match runner.forward(weights, &step, stats) {
            Ok(normed) => normed,
            Err(fault) => {
                (self.warn)(format!("the sampler goes on without CUDA graphs, as {fault}"));
                self.settings.graphs = false;
                self.clear_cache();
                return Ok(Vec::new());
            }
        };
        let drawn = draw(&weights.decoder, &normed, &step.uniform, &self.settings)?;
        let completions = scheduler.complete(&step, &drawn, stats);
        stats.steps += 1;
        if !step.has_prefill {
            stats.decode_tokens += stats.sampled_tokens - before;
            stats.decode_seconds += started.elapsed().as_secs_f64();
        }
        Ok(completions)
    }

    fn scheduler(&mut self) -> Result<&mut Scheduler> {
        Ok(&mut self.cache.as_mut().context("the sampler has no cache")?.0)
    }

    fn clear_cache(&mut self) {
        if let Some((scheduler, runner)) = &mut self.cache {
            scheduler.clear_cache();
            runner.reset_graphs(self.base.runtime.capture().filter(|_| self.settings.graphs));
        }
    }

    /// If the device has less free than was planned, the cache is made smaller.
    fn allocate(&mut self) -> Result<()> {
        let EngineSettings { slots, max_tokens, draft_tokens, stop_id, .. } = self.settings;
        let fewest = max_tokens.div_ceil(PAGE_TOKENS);
        let planned = (self.settings.cache_tokens / PAGE_TOKENS).min(slots * fewest).max(fewest);
        let drafted_batch =
            if self.base.runtime.is_gpu() { DRAFTED_BATCH_ON_GPU } else { DRAFTED_BATCH_ON_CPU };
        let (page_tokens, prefill_tokens, mut pages) = (PAGE_TOKENS, PREFILL_TOKENS, planned);
        while self.cache.is_none() {
            let limits = Limits {
                slots,
                pages,
                page_tokens,
                prefill_tokens,
                draft_tokens,
                drafted_batch,
                stop_id,
            };
            match Runner::new(&self.base, pages) {
                Ok(runner) => self.cache = Some((Scheduler::new(limits), runner)),
                Err(_) if pages > fewest => pages = (pages * 3 / 4).max(fewest),
                Err(error) => return Err(error.context("cannot allocate the sampler's cache")),
            }
            self.clear_cache();
        }
        if pages < planned {
            self.settings.cache_tokens = pages * PAGE_TOKENS;
            let tokens = [pages, planned].map(|pages| pages * PAGE_TOKENS);
            (self.warn)(format!(
                "memory is short: the KV cache has {} tokens, not {}",
                tokens[0], tokens[1]
            ));
        }
        Ok(())
    }
}
