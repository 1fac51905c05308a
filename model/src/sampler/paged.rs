//! The native back end's generator: continuous batching over a paged cache.

use std::time::Instant;

use anyhow::{Result, bail};
use arc_ops::kernels::PAGE_TOKENS;
use tch::{Kind, Tensor};

use super::generator::{EngineState, Generator, UNPUBLISHED, draw};
use super::handle::{Completion, Request};
use super::runner::Runner;
use super::scheduler::{Limits, Scheduler};
use super::settings::EngineSettings;
use super::weights::Weights;
use crate::adapter::Adapter;
use crate::head::Head;
use crate::memory::{Footprint, PREFILL_TOKENS};
use crate::native::layers::Native;

/// Up to about this many tokens, a step's time is that of reading the weights, and drafts are free.
const DRAFTED_BATCH_ON_GPU: usize = 128;
const DRAFTED_BATCH_ON_CPU: usize = 16;

pub(crate) struct Paged {
    base: Native,
    head: Head,
    published: Option<Weights>,
    /// Allocated when it is first needed.
    cache: Option<(Scheduler, Runner)>,
}

impl Paged {
    pub(crate) fn new(base: Native, head: Head) -> Self {
        Self { base, head, published: None, cache: None }
    }

    fn scheduler(&mut self) -> &mut Scheduler {
        &mut self.cache.as_mut().expect("the generator has been started").0
    }

    /// Holds the memory that a step needs beside the cache, if the device has it.
    fn room_for_steps(&self, slots: usize, max_tokens: usize) -> Option<Tensor> {
        let Native { config, runtime, .. } = &self.base;
        let bytes = Footprint { config, runtime: *runtime }.sampling(slots, max_tokens, 0);
        Tensor::f_empty([bytes as i64], (Kind::Uint8, runtime.device)).ok()
    }

    fn clear_cache(&mut self, settings: &EngineSettings) {
        if let Some((scheduler, runner)) = &mut self.cache {
            scheduler.clear_cache();
            runner.reset_graphs(self.base.runtime.capture().filter(|_| settings.graphs));
        }
    }
}

impl Generator for Paged {
    fn publish(&mut self, adapter: Option<&Adapter>, EngineState { settings, .. }: &EngineState) {
        self.clear_cache(settings);
        drop(self.published.take());
        self.published = Some(Weights::new(&self.base, &self.head, adapter, settings.copy_weights));
    }

    fn sleep(&mut self) {
        (self.cache, self.published) = (None, None);
    }

    /// If the device has less free than was planned, the cache is made smaller.
    fn start(&mut self, EngineState { settings, warn, .. }: &mut EngineState) -> Result<()> {
        let EngineSettings { slots, max_tokens, draft_tokens, stop_ids, .. } = *settings;
        let fewest = max_tokens.div_ceil(PAGE_TOKENS);
        let planned = (settings.cache_tokens / PAGE_TOKENS).min(slots * fewest).max(fewest);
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
                stop_ids,
            };
            // A cache that is cut to what is free would leave nothing for a step's own tensors.
            let room_for_steps = (pages < planned).then(|| self.room_for_steps(slots, max_tokens));
            match Runner::new(&self.base, pages) {
                Ok(runner) => self.cache = Some((Scheduler::new(limits), runner)),
                Err(_) if pages > fewest => pages = (pages * 3 / 4).max(fewest),
                Err(error) => return Err(error.context("cannot allocate the sampler's cache")),
            }
            drop(room_for_steps);
            self.clear_cache(settings);
        }
        if pages < planned {
            settings.cache_tokens = pages * PAGE_TOKENS;
            let tokens = [pages, planned].map(|pages| pages * PAGE_TOKENS);
            warn(format!(
                "memory is short: the KV cache has {} tokens, not {}",
                tokens[0], tokens[1]
            ));
        }
        Ok(())
    }

    fn submit(&mut self, request: Request) {
        self.scheduler().submit(request);
    }

    fn close(&mut self, slot: usize) {
        self.scheduler().close(slot);
    }

    fn is_idle(&self) -> bool {
        self.cache.as_ref().is_none_or(|(scheduler, _)| scheduler.is_idle())
    }

    fn step(&mut self, state: &mut EngineState) -> Result<Vec<Completion>> {
        let EngineState { settings, stats, warn } = state;
        let Self { published: Some(weights), cache: Some((scheduler, runner)), .. } = self else {
            bail!(UNPUBLISHED);
        };
        let (started, before) = (Instant::now(), stats.sampled_tokens);
        let step = scheduler.schedule(stats);
        let normed = match runner.forward(weights, &step, stats) {
            Ok(normed) => normed,
            Err(fault) => {
                warn(format!("the sampler goes on without CUDA graphs, as {fault}"));
                settings.graphs = false;
                self.clear_cache(settings);
                return Ok(Vec::new());
            }
        };
        let drawn = draw(&weights.head, &normed, &step.uniform, settings)?;
        let completions = scheduler.complete(&step, &drawn, stats);
        stats.steps += 1;
        if !step.has_prefill {
            stats.decode_tokens += stats.sampled_tokens - before;
            stats.decode_seconds += started.elapsed().as_secs_f64();
        }
        Ok(completions)
    }

    fn interrupt(&mut self) -> Vec<Completion> {
        self.scheduler().interrupt()
    }

    fn stop(&mut self, has_failed: bool) {
        match has_failed {
            true => self.cache = None,
            false => self.scheduler().close_all(),
        }
    }
}
