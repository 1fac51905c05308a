//! The sampler's scheduler and page pool without a model. A step computes nothing, and reports what
//! it would have read and computed.

use arc_ops::Span;
use arc_ops::kernels::PAGE_TOKENS;

use super::handle::{Completion, Request};
use super::scheduler::{Scheduler, SchedulerLimits};
use super::stats::EngineStats;
use crate::memory::PREFILL_TOKENS;

/// No token that a dry run draws is this one, so each turn runs to its `max_tokens`.
const STOP_ID: u32 = u32::MAX;

pub struct DryRun {
    scheduler: Scheduler,
    page_tokens: usize,
    stats: EngineStats,
    /// For each page, the number of the last step that read it.
    last_read: Vec<usize>,
}

/// The work of one step.
pub struct StepWork {
    /// The positions that each sequence runs, in the sequence's own numbering.
    pub spans: Vec<std::ops::Range<usize>>,
    /// The number of tokens that are drawn.
    pub draws: usize,
    /// The tokens in the pages that attention reads. A page that sequences share counts once.
    pub cache_tokens: usize,
}

impl DryRun {
    /// Each of the dry run's tokens stands for `stride` real tokens, and so each of its steps for
    /// `stride` real steps. `stride` must divide a page. `cache_tokens` counts the dry run's tokens.
    pub fn new(slots: usize, cache_tokens: usize, stride: usize) -> Self {
        let page_tokens = PAGE_TOKENS / stride;
        let pages = cache_tokens / page_tokens;
        let limits = SchedulerLimits {
            slots,
            pages,
            page_tokens,
            prefill_tokens: PREFILL_TOKENS,
            draft_tokens: 0,
            drafted_batch: 0,
            stop_ids: [STOP_ID; _],
        };
        Self {
            scheduler: Scheduler::new(limits),
            page_tokens,
            stats: EngineStats::default(),
            last_read: vec![0; pages + 1],
        }
    }

    pub fn submit(&mut self, request: Request) {
        self.scheduler.submit(request);
    }

    pub fn close(&mut self, slot: usize) {
        self.scheduler.close(slot);
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn stats(&self) -> EngineStats {
        self.stats
    }

    /// Gives up the cache as for an update, and returns what each unfinished turn has sampled.
    pub fn sleep(&mut self) -> Vec<Completion> {
        let completions = self.scheduler.interrupt();
        self.scheduler.close_all();
        self.scheduler.clear_cache();
        completions
    }

    /// Takes a step, and returns its work and the completions of the turns that it ended. The dry
    /// run must not be idle.
    pub fn step(&mut self) -> (StepWork, Vec<Completion>) {
        let step = self.scheduler.schedule(&mut self.stats);
        self.stats.steps += 1;

        let mut pages_read = 0;
        for &page in step.spans.iter().flat_map(|span| &span.pages) {
            let last_read = std::mem::replace(&mut self.last_read[page as usize], self.stats.steps);
            pages_read += usize::from(last_read != self.stats.steps);
        }
        let work = StepWork {
            spans: step.spans.iter().map(Span::positions).collect(),
            draws: step.uniforms.len(),
            cache_tokens: pages_read * self.page_tokens,
        };

        // Each sequence draws its own random tokens, so sequences share no more than their prompts.
        let drawn: Vec<_> = step.uniforms.iter().map(|uniform| (uniform.to_bits(), 0.0)).collect();
        (work, self.scheduler.complete(&step, &drawn, &mut self.stats))
    }
}

#[cfg(test)]
mod tests {
    use super::{DryRun, Request};

    #[test]
    fn a_decoding_step_reads_a_shared_prompt_once() {
        let mut run = DryRun::new(3, 6400, 1);
        for slot in 0..3 {
            let seed = slot as u64;
            run.submit(Request { slot, seed, ids: vec![7; 640], max_tokens: 200, priority: 0 });
        }
        let steps: Vec<_> = (0..100).map(|_| run.step().0).collect();

        // Ten pages of prompt, and two pages for each sequence's 90 or so own tokens.
        assert_eq!(steps[99].cache_tokens, 640 + 3 * 128);
        assert_eq!(steps[99].draws, 3);
    }

    #[test]
    fn in_a_full_cache_the_lowest_priority_number_finishes_first() {
        let mut run = DryRun::new(2, 640, 1);
        for (slot, priority) in [(0, 9), (1, 3)] {
            let ids = vec![slot as u32; 10];
            run.submit(Request { slot, seed: 0, ids, max_tokens: 600, priority });
        }

        let mut finished = Vec::new();
        while !run.is_idle() {
            finished.extend(run.step().1.iter().map(|completion| completion.slot));
        }
        assert_eq!(finished, [1, 0]);
    }
}
