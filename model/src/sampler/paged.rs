//! The native backend's generator: continuous batching over a paged KV cache.

use std::time::Instant;

use anyhow::{Result, bail};
use arc_ops::kernels::PAGE_TOKENS;
use tch::{Kind, Tensor};

use super::generator::{EngineState, Generator, UNPUBLISHED, draw};
use super::handle::{Completion, Request};
use super::runner::Runner;
use super::scheduler::{Scheduler, SchedulerLimits};
use super::settings::EngineSettings;
use super::weights::SamplerWeights;
use crate::adapter::Adapter;
use crate::head::Head;
use crate::memory::{Footprint, PREFILL_TOKENS};
use crate::native::layers::NativeModel;

// Up to about this many tokens, a step's time goes into reading the weights, so drafts are free.
const DRAFTED_BATCH_ON_GPU: usize = 128;
const DRAFTED_BATCH_ON_CPU: usize = 16;

pub(crate) struct PagedGenerator {
    base: NativeModel,
    head: Head,
    published: Option<SamplerWeights>,
    /// Allocated when serving starts, and freed by a sleep or a failure.
    cache: Option<PagedCache>,
}

/// The two halves of the KV cache: the scheduler knows what each page holds, and the runner has the
/// pages' tensors.
struct PagedCache {
    scheduler: Scheduler,
    runner: Runner,
}

impl PagedGenerator {
    pub(crate) fn new(base: NativeModel, head: Head) -> Self {
        Self { base, head, published: None, cache: None }
    }

    fn scheduler(&mut self) -> &mut Scheduler {
        &mut self.cache.as_mut().expect("the generator has been started").scheduler
    }

    /// Allocates a cache of `planned_pages`. While that fails, it tries a quarter fewer, down to
    /// `fewest_pages`. Returns the number of pages that the cache has.
    fn allocate_cache(
        &mut self,
        settings: &EngineSettings,
        planned_pages: usize,
        fewest_pages: usize,
    ) -> Result<usize> {
        let mut pages = planned_pages;
        loop {
            // A cache that is cut to the free memory would leave none for a step's own tensors.
            let _step_memory = (pages < planned_pages).then(|| self.hold_step_memory(settings));

            match Runner::new(&self.base, pages) {
                Ok(runner) => {
                    let scheduler = Scheduler::new(self.limits(settings, pages));
                    self.cache = Some(PagedCache { scheduler, runner });
                    return Ok(pages);
                }
                Err(_) if pages > fewest_pages => pages = (pages * 3 / 4).max(fewest_pages),
                Err(error) => return Err(error.context("cannot allocate the sampler's cache")),
            }
        }
    }

    /// A tensor as large as the memory that a step needs beside the cache, if the device has room.
    fn hold_step_memory(&self, settings: &EngineSettings) -> Option<Tensor> {
        let footprint = Footprint { config: &self.base.config, runtime: self.base.runtime };
        let bytes = footprint.sampling(settings.slots, settings.max_tokens, 0);
        Tensor::f_empty([bytes as i64], (Kind::Uint8, self.base.runtime.device)).ok()
    }

    fn limits(&self, settings: &EngineSettings, pages: usize) -> SchedulerLimits {
        let is_gpu = self.base.runtime.is_gpu();
        SchedulerLimits {
            slots: settings.slots,
            pages,
            page_tokens: PAGE_TOKENS,
            prefill_tokens: PREFILL_TOKENS,
            draft_tokens: settings.draft_tokens,
            drafted_batch: if is_gpu { DRAFTED_BATCH_ON_GPU } else { DRAFTED_BATCH_ON_CPU },
            stop_ids: settings.stop_ids,
        }
    }

    /// Frees every page and drops the CUDA graphs. The cache's memory stays allocated.
    fn clear_cache(&mut self, settings: &EngineSettings) {
        if let Some(cache) = &mut self.cache {
            let capture = if settings.graphs { self.base.runtime.capture() } else { None };
            cache.scheduler.clear_cache();
            cache.runner.reset_graphs(capture);
        }
    }
}

impl Generator for PagedGenerator {
    fn publish(&mut self, adapter: Option<&Adapter>, EngineState { settings, .. }: &EngineState) {
        self.clear_cache(settings);
        // The old weights are freed first, so that two copies never exist at once.
        self.published = None;
        self.published =
            Some(SamplerWeights::new(&self.base, &self.head, adapter, settings.copy_weights));
    }

    fn sleep(&mut self) {
        self.cache = None;
        self.published = None;
    }

    /// If the device has less free memory than was planned, the cache is made smaller.
    fn start(&mut self, EngineState { settings, warn, .. }: &mut EngineState) -> Result<()> {
        if self.cache.is_some() {
            return Ok(());
        }

        let pages_per_sequence = settings.max_tokens.div_ceil(PAGE_TOKENS);
        let planned_pages = (settings.cache_tokens / PAGE_TOKENS)
            .min(settings.slots * pages_per_sequence)
            .max(pages_per_sequence);
        let pages = self.allocate_cache(settings, planned_pages, pages_per_sequence)?;
        // This also turns the new runner's CUDA graphs on.
        self.clear_cache(settings);

        if pages < planned_pages {
            let tokens = pages * PAGE_TOKENS;
            let planned_tokens = planned_pages * PAGE_TOKENS;
            settings.cache_tokens = tokens;
            warn(format!(
                "memory is short: the KV cache has {tokens} tokens, not {planned_tokens}"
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
        self.cache.as_ref().is_none_or(|cache| cache.scheduler.is_idle())
    }

    fn step(&mut self, state: &mut EngineState) -> Result<Vec<Completion>> {
        let EngineState { settings, stats, warn } = state;
        let Self { published: Some(weights), cache: Some(cache), .. } = self else {
            bail!(UNPUBLISHED);
        };
        let started = Instant::now();
        let sampled_before = stats.sampled_tokens;

        let step = cache.scheduler.schedule(stats);
        let states = match cache.runner.forward(weights, &step, stats) {
            Ok(states) => states,
            Err(fault) => {
                // The failed graph may have corrupted the cache, so every turn is prefilled again.
                warn(format!("the sampler goes on without CUDA graphs, as {fault}"));
                settings.graphs = false;
                self.clear_cache(settings);
                return Ok(Vec::new());
            }
        };
        let drawn = draw(&weights.head, &states, &step.uniforms, settings)?;
        let completions = cache.scheduler.complete(&step, &drawn, stats);

        stats.steps += 1;
        if !step.has_prefill {
            stats.decode_tokens += stats.sampled_tokens - sampled_before;
            stats.decode_seconds += started.elapsed().as_secs_f64();
        }
        Ok(completions)
    }

    fn interrupt(&mut self) -> Vec<Completion> {
        self.scheduler().interrupt()
    }

    fn stop(&mut self, has_failed: bool) {
        if has_failed {
            self.cache = None;
        } else {
            self.scheduler().close_all();
        }
    }
}
