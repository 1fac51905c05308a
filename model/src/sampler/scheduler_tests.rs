//! Tests the scheduler over a simulated KV cache. Each entry of that cache holds a hash of the
//! adapter's version and of all tokens up to the entry. The simulated model draws from that hash,
//! so reading any wrong entry changes its output.

use std::collections::HashSet;

use arc_ops::Span;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::generator::DrawnToken;
use super::handle::{Completion, Request};
use super::pages::PADDING_PAGE;
use super::scheduler::{Scheduler, SchedulerLimits, Step};
use super::stats::EngineStats;

/// The vocabulary is 0, 1 and this stop token.
const STOP: u32 = 2;
/// The most tokens in a sequence.
const LONGEST: usize = 60;

/// The hash of a context, from the hash of all but its last token.
fn extend_hash(hash: u64, id: u32) -> u64 {
    (hash ^ u64::from(id)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) + 1
}

/// The simulated model. It mostly alternates between 0 and 1, so that drafts are often right.
fn next_token(hash: u64, last_id: u32, uniform: f32) -> u32 {
    if uniform < 0.8 { u32::from(last_id == 0) } else { (hash % 3) as u32 }
}

/// A simulated log-probability, which tells the hash that its token was drawn from.
fn logprob_of(hash: u64) -> f32 {
    (hash >> 44) as f32
}

struct Simulation {
    limits: SchedulerLimits,
    scheduler: Scheduler,
    /// The hashes by page, and then by position in the page.
    cache: Vec<Vec<u64>>,
    /// The adapter's version, which is the hash of an empty context.
    version: u64,
    stats: EngineStats,
    /// By slot. A turn's tokens are appended once the turn is complete.
    contexts: Vec<Vec<u32>>,
    /// By slot.
    pending: Vec<Option<PendingTurn>>,
}

#[derive(Clone)]
struct PendingTurn {
    request: Request,
    /// Every version of the adapter since the request was made.
    versions: Vec<u64>,
}

impl Simulation {
    fn new(limits: SchedulerLimits) -> Self {
        Self {
            limits,
            scheduler: Scheduler::new(limits),
            cache: vec![vec![0; limits.page_tokens]; limits.pages + 1],
            version: 1,
            stats: EngineStats::default(),
            contexts: vec![Vec::new(); limits.slots],
            pending: vec![None; limits.slots],
        }
    }

    fn submit(&mut self, slot: usize, seed: u64, max_tokens: usize) {
        let request =
            Request { slot, seed, ids: self.contexts[slot].clone(), max_tokens, priority: 0 };
        self.pending[slot] =
            Some(PendingTurn { request: request.clone(), versions: vec![self.version] });
        self.scheduler.submit(request);
    }

    /// Continues the slot's episode after a random tool result, or starts a new episode from the
    /// beginning of one of three `prompts`.
    fn submit_random(&mut self, slot: usize, prompts: &[Vec<u32>], random: &mut ChaCha8Rng) {
        let context = &mut self.contexts[slot];
        for _ in 0..random.random_range(0..9) {
            context.push(random.random_range(0..2));
        }

        if context.is_empty() || context.len() >= LONGEST || random.random_bool(0.2) {
            let prompt = &prompts[random.random_range(0..3)];
            *context = prompt[..random.random_range(1..=40)].into();
            if random.random_bool(0.7) {
                self.scheduler.close(slot);
            }
        }

        let room = LONGEST - context.len();
        self.submit(slot, random.random(), random.random_range(1..=room));
    }

    fn publish(&mut self) {
        self.version += 1;
        self.scheduler.clear_cache();
        for turn in self.pending.iter_mut().flatten() {
            turn.versions.push(self.version);
        }
    }

    fn step(&mut self) {
        let step = self.scheduler.schedule(&mut self.stats);
        let without_drafts = self.limits.prefill_tokens + self.limits.slots;
        let largest_step = without_drafts.max(self.limits.drafted_batch);
        assert!((1..=largest_step).contains(&step.ids.len()));

        let drawn = self.forward(&step);
        for completion in self.scheduler.complete(&step, &drawn, &mut self.stats) {
            self.check_and_append(&completion);
        }
        self.check_references();
    }

    fn forward(&mut self, step: &Step) -> Vec<DrawnToken> {
        for copy in &step.copies {
            self.cache[copy.to as usize] = self.cache[copy.from as usize].clone();
        }
        self.check_written_pages_are_private(&step.spans);

        let page_tokens = self.limits.page_tokens;
        let mut ids = step.ids.iter();
        let mut new_hashes = Vec::new();
        for span in &step.spans {
            let mut hash = self.version;
            for position in 0..span.positions().end {
                let page = span.pages[position / page_tokens];
                let entry = &mut self.cache[page as usize][position % page_tokens];
                if position >= span.before {
                    *entry = extend_hash(hash, *ids.next().expect("the step has its ids"));
                    new_hashes.push(*entry);
                } else {
                    // A cached entry must follow from the entry before it, under this version.
                    let follows = (0..3).any(|id| extend_hash(hash, id) == *entry);
                    assert!(follows, "a wrong entry is read");
                }
                hash = *entry;
            }
        }

        let mut drawn = Vec::new();
        for (&index, &uniform) in step.draw_indices.iter().zip(&step.uniforms) {
            let hash = new_hashes[index];
            drawn.push((next_token(hash, step.ids[index], uniform), logprob_of(hash)));
        }
        drawn
    }

    /// No span may use a page that another span of the step writes.
    fn check_written_pages_are_private(&self, spans: &[Span]) {
        for (index, span) in spans.iter().enumerate() {
            let first_written = span.before / self.limits.page_tokens;
            let written: HashSet<&u32> = span.pages[first_written..].iter().collect();
            for (other_index, other) in spans.iter().enumerate() {
                if other_index != index {
                    assert!(other.pages.iter().all(|page| !written.contains(page)));
                }
            }
        }
    }

    /// Samples the turn again without any cache, and compares. The turn then joins its context.
    fn check_and_append(&mut self, completion: &Completion) {
        let PendingTurn { request, versions } =
            self.pending[completion.slot].take().expect("the completion was asked for");
        let mut random = ChaCha8Rng::seed_from_u64(request.seed);
        random.set_stream(request.ids.len() as u64);

        let context = &mut self.contexts[completion.slot];
        for (&id, &logprob) in completion.ids.iter().zip(&completion.logprobs) {
            let hash = versions
                .iter()
                .map(|&version| context.iter().copied().fold(version, extend_hash))
                .find(|&hash| logprob_of(hash) == logprob)
                .expect("the token was drawn from its own context");
            assert_eq!(id, next_token(hash, context[context.len() - 1], random.random()));
            context.push(id);
        }

        let first_stop = completion.ids.iter().position(|id| *id == STOP);
        assert_eq!(completion.ids.len(), first_stop.map_or(request.max_tokens, |index| index + 1));
        assert!(completion.ids.len() <= request.max_tokens);
    }

    /// The pool's reference counts must agree with the page tables.
    fn check_references(&self) {
        let mut expected = vec![0; self.limits.pages + 1];
        for sequence in &self.scheduler.sequences {
            for &page in &sequence.table.pages {
                expected[page as usize] += 1;
            }
        }

        assert_eq!(self.scheduler.pool.references(), expected);
        assert_eq!(expected[PADDING_PAGE as usize], 0);
        let unused = expected.iter().filter(|count| **count == 0).count() - 1;
        assert_eq!(self.scheduler.pool.free_pages(), unused);
    }
}

fn random_limits(random: &mut ChaCha8Rng) -> SchedulerLimits {
    let slots = random.random_range(1..9);
    let page_tokens = random.random_range(2..9);
    let fewest_pages = LONGEST.div_ceil(page_tokens);
    SchedulerLimits {
        slots,
        pages: random.random_range(fewest_pages..=3 * fewest_pages),
        page_tokens,
        prefill_tokens: random.random_range(1..30),
        draft_tokens: random.random_range(0..5),
        drafted_batch: random.random_range(0..20),
        stop_ids: [STOP; 4],
    }
}

/// Runs a scheduler with random limits under a random load. New episodes keep coming, so an episode
/// that could run only when the load fell would wait for ever.
fn run_random_load(seed: u64) -> EngineStats {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let limits = random_limits(&mut random);
    let mut simulation = Simulation::new(limits);
    let prompts: Vec<Vec<u32>> =
        (0..3).map(|_| (0..40).map(|_| random.random_range(0..2)).collect()).collect();

    let mut steps_waited = vec![0; limits.slots];
    for _ in 0..1500 {
        for (slot, waited) in steps_waited.iter_mut().enumerate() {
            *waited = if simulation.pending[slot].is_some() { *waited + 1 } else { 0 };
            // At worst each older episode runs alone, at one token a step.
            assert!(*waited < 2 * limits.slots * LONGEST, "seed {seed}: slot {slot} starves");
            if *waited == 0 && !random.random_bool(0.5) {
                simulation.submit_random(slot, &prompts, &mut random);
            }
        }
        if random.random_bool(0.005) {
            simulation.publish();
        }
        if !simulation.scheduler.is_idle() {
            simulation.step();
        }
    }

    simulation.scheduler.clear_cache();
    assert_eq!(simulation.scheduler.pool.free_pages(), limits.pages);
    simulation.stats
}

#[test]
fn under_any_load_no_page_is_leaked_or_misused_and_no_episode_starves() {
    let mut evicted = 0;
    let mut accepted = 0;
    let mut rejected = 0;
    for seed in 0..300 {
        let stats = run_random_load(seed);
        evicted += stats.evicted_tokens;
        accepted += stats.accepted_tokens;
        rejected += stats.drafted_tokens - stats.accepted_tokens;
    }

    // The loads must have exercised eviction, and both outcomes of a draft.
    assert!(evicted > 1000, "{evicted} tokens were evicted");
    assert!(accepted > 1000, "{accepted} draft tokens were accepted");
    assert!(rejected > 1000, "{rejected} draft tokens were rejected");
}

#[test]
fn a_group_computes_and_holds_its_prompt_once() {
    let mut simulation = Simulation::new(SchedulerLimits {
        slots: 8,
        pages: 100,
        page_tokens: 8,
        prefill_tokens: 16,
        draft_tokens: 0,
        drafted_batch: 0,
        stop_ids: [STOP; 4],
    });
    for slot in 0..8 {
        simulation.contexts[slot] = (0..45).map(|index| index * index % 7 % 2).collect();
        simulation.submit(slot, slot as u64, 1);
    }

    while !simulation.scheduler.is_idle() {
        simulation.step();
    }

    // The first sequence runs all 45 tokens. Each of the other seven runs only the last token, in a
    // page of its own after the five full pages that all share.
    assert_eq!(simulation.stats.prefilled_tokens, 45 + 7);
    assert_eq!(simulation.stats.peak_cache_tokens, (5 + 8) * 8);
}
