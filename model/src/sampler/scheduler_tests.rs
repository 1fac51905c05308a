//! The scheduler over a simulated cache, in which each place holds a hash of the adapter's version
//! and of all ids up to it. A model that reads any wrong place then draws other tokens.

use std::collections::HashSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::handle::Request;
use super::pages::PADDING_PAGE;
use super::scheduler::{Limits, Scheduler, Step};
use super::stats::EngineStats;

const STOP: u32 = 2;
const LONGEST: usize = 60;

fn chained(hash: u64, id: u32) -> u64 {
    (hash ^ u64::from(id)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) + 1
}

/// Mostly a function of the last token, so that drafts are often right.
fn drawn(hash: u64, last: u32, uniform: f32) -> u32 {
    if uniform < 0.8 { u32::from(last == 0) } else { (hash % 3) as u32 }
}

struct Simulation {
    limits: Limits,
    scheduler: Scheduler,
    cache: Vec<Vec<u64>>,
    version: u64,
    stats: EngineStats,
    /// By slot, with what has been sampled once a turn is complete.
    contexts: Vec<Vec<u32>>,
    /// By slot, the request that is being served and the versions since it was made.
    turns: Vec<Option<(Request, Vec<u64>)>>,
}

impl Simulation {
    fn new(limits: Limits) -> Self {
        Self {
            limits,
            scheduler: Scheduler::new(limits),
            cache: vec![vec![0; limits.page_tokens]; limits.pages + 1],
            version: 1,
            stats: EngineStats::default(),
            contexts: vec![Vec::new(); limits.slots],
            turns: vec![None; limits.slots],
        }
    }

    fn submit(&mut self, slot: usize, seed: u64, max_tokens: usize) {
        let request = Request { slot, seed, ids: self.contexts[slot].clone(), max_tokens };
        self.turns[slot] = Some((request.clone(), vec![self.version]));
        self.scheduler.submit(request);
    }

    fn publish(&mut self) {
        self.version += 1;
        self.scheduler.clear_cache();
        self.turns.iter_mut().flatten().for_each(|(_, versions)| versions.push(self.version));
    }

    /// A log-probability carries the hash that its token was drawn from.
    fn forward(&mut self, step: &Step) -> Vec<(u32, f32)> {
        for &[from, to] in &step.copies {
            self.cache[to as usize] = self.cache[from as usize].clone();
        }
        let (size, mut ids) = (self.limits.page_tokens, step.ids.iter());
        let mut hashes = Vec::new();
        for (index, span) in step.spans.iter().enumerate() {
            let written: HashSet<_> = span.pages[span.before / size..].iter().collect();
            let mut others = step.spans.iter().enumerate().filter(|(other, _)| *other != index);
            assert!(
                others.all(|(_, other)| other.pages.iter().all(|page| !written.contains(page)))
            );
            let mut hash = self.version;
            for at in 0..span.positions().end {
                let place = &mut self.cache[span.pages[at / size] as usize][at % size];
                if at >= span.before {
                    *place = chained(hash, *ids.next().expect("the step has its ids"));
                    hashes.push(*place);
                } else {
                    // It must follow from the one before it, under this version.
                    assert!((0..3).any(|id| chained(hash, id) == *place), "a wrong place is read");
                }
                hash = *place;
            }
        }
        let draw = |(&row, &uniform): (&usize, &f32)| {
            (drawn(hashes[row], step.ids[row], uniform), (hashes[row] >> 44) as f32)
        };
        step.rows.iter().zip(&step.uniform).map(draw).collect()
    }

    fn step(&mut self) {
        let step = self.scheduler.schedule(&mut self.stats);
        let most = self.limits.prefill_tokens + self.limits.slots;
        assert!((1..=most.max(self.limits.drafted_batch)).contains(&step.ids.len()));
        let draws = self.forward(&step);
        for completion in self.scheduler.complete(&step, &draws, &mut self.stats) {
            let (request, versions) = self.turns[completion.slot].take().expect("it was asked for");
            let mut random = ChaCha8Rng::seed_from_u64(request.seed);
            random.set_stream(request.ids.len() as u64);
            let context = &mut self.contexts[completion.slot];
            for (&id, &logprob) in completion.ids.iter().zip(&completion.logprobs) {
                let hashes =
                    versions.iter().map(|&v| context.iter().fold(v, |a, &b| chained(a, b)));
                let hash = hashes.into_iter().find(|hash| (hash >> 44) as f32 == logprob);
                let hash = hash.expect("it was drawn from its own context");
                assert_eq!(id, drawn(hash, context[context.len() - 1], random.random()));
                context.push(id);
            }
            let stop = completion.ids.iter().position(|id| *id == STOP);
            assert_eq!(completion.ids.len(), stop.map_or(request.max_tokens, |at| at + 1));
            assert!(completion.ids.len() <= request.max_tokens);
        }
        self.check_references();
    }

    fn check_references(&self) {
        let mut expected = vec![0; self.limits.pages + 1];
        for page in self.scheduler.episodes.iter().flat_map(|episode| &episode.table.pages) {
            expected[*page as usize] += 1;
        }
        assert_eq!(self.scheduler.pool.references(), expected);
        assert_eq!(expected[PADDING_PAGE as usize], 0);
        let unused = expected.iter().filter(|count| **count == 0).count() - 1;
        assert_eq!(self.scheduler.pool.free_pages(), unused);
    }
}

#[test]
fn under_any_load_no_page_is_leaked_or_misused_and_no_episode_starves() {
    let mut totals = [0; 3];
    for seed in 0..300 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (slots, page_tokens) = (random.random_range(1..9), random.random_range(2..9));
        let fewest = LONGEST.div_ceil(page_tokens);
        let mut simulation = Simulation::new(Limits {
            slots,
            pages: random.random_range(fewest..=3 * fewest),
            page_tokens,
            prefill_tokens: random.random_range(1..30),
            draft_tokens: random.random_range(0..5),
            drafted_batch: random.random_range(0..20),
            stop_ids: [STOP; 4],
        });
        let prompts: Vec<Vec<u32>> =
            (0..3).map(|_| (0..40).map(|_| random.random_range(0..2)).collect()).collect();
        // New episodes keep coming, so one that only ran when the load fell would wait for ever.
        let mut waited = vec![0; slots];
        for _ in 0..1500 {
            for (slot, waited) in waited.iter_mut().enumerate() {
                *waited = if simulation.turns[slot].is_some() { *waited + 1 } else { 0 };
                // At worst each older episode runs alone, at a token a step.
                assert!(*waited < 2 * slots * LONGEST, "seed {seed}: slot {slot} starves");
                if *waited > 0 || random.random_bool(0.5) {
                    continue;
                }
                let context = &mut simulation.contexts[slot];
                context.extend((0..random.random_range(0..9)).map(|_| random.random_range(0..2)));
                if context.is_empty() || context.len() >= LONGEST || random.random_bool(0.2) {
                    *context =
                        prompts[random.random_range(0..3)][..random.random_range(1..=40)].into();
                    random.random_bool(0.7).then(|| simulation.scheduler.close(slot));
                }
                let room = LONGEST - simulation.contexts[slot].len();
                simulation.submit(slot, random.random(), random.random_range(1..=room));
            }
            if random.random_bool(0.005) {
                simulation.publish();
            }
            if !simulation.scheduler.is_idle() {
                simulation.step();
            }
        }
        simulation.scheduler.clear_cache();
        assert_eq!(simulation.scheduler.pool.free_pages(), simulation.limits.pages);
        let EngineStats { evicted_tokens, drafted_tokens, accepted_tokens, .. } = simulation.stats;
        let counts = [evicted_tokens, accepted_tokens, drafted_tokens - accepted_tokens];
        totals = std::array::from_fn(|at| totals[at] + counts[at]);
    }
    assert!(totals.iter().all(|count| *count > 1000), "{totals:?}");
}

#[test]
fn a_group_computes_and_holds_its_prompt_once() {
    let mut simulation = Simulation::new(Limits {
        slots: 8,
        pages: 100,
        page_tokens: 8,
        prefill_tokens: 16,
        draft_tokens: 0,
        drafted_batch: 0,
        stop_ids: [STOP; 4],
    });
    for slot in 0..8 {
        simulation.contexts[slot] = (0..45).map(|at| at * at % 7 % 2).collect();
        simulation.submit(slot, slot as u64, 1);
    }
    while !simulation.scheduler.is_idle() {
        simulation.step();
    }
    // Each of the others runs the last token, in a page of its own after the five full ones.
    assert_eq!(simulation.stats.prefilled_tokens, 45 + 7);
    assert_eq!(simulation.stats.peak_cache_tokens, (5 + 8) * 8);
}
