//! Continuous batching over a paged cache. A step has the next token of each sequence that is
//! decoding, a chunk of those in prefill, and drafts while there is room.
//!
//! Older episodes go first. When pages run out, an episode takes them from finished ones and then
//! from the youngest, which prefill them again later. So the oldest always runs, and none starves.

use std::collections::HashSet;

use arc_ops::Span;

use super::drafts::NgramIndex;
use super::generator::Turn;
use super::handle::{Completion, Request};
use super::pages::{PagePool, PageTable, common_prefix};
use super::stats::EngineStats;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) slots: usize,
    /// They must hold the longest sequence.
    pub(super) pages: usize,
    pub(super) page_tokens: usize,
    /// For all sequences of a step.
    pub(super) prefill_tokens: usize,
    /// For each sequence.
    pub(super) draft_tokens: usize,
    /// Drafts fill a step up to this many tokens.
    pub(super) drafted_batch: usize,
    pub(super) stop_ids: [u32; 4],
}

pub(super) struct Scheduler {
    limits: Limits,
    pub(super) pool: PagePool,
    /// By slot.
    pub(super) episodes: Vec<Episode>,
    started: u64,
}

#[derive(Default)]
pub(super) struct Episode {
    /// The context, and then what has been sampled.
    ids: Vec<u32>,
    pub(super) table: PageTable,
    /// Its place in the order of starting.
    number: u64,
    /// A closed one keeps its pages for others to share, until they are needed.
    is_open: bool,
    turn: Option<Turn>,
    ngrams: NgramIndex,
}

/// One forward pass.
#[derive(Default)]
pub(super) struct Step {
    /// Pages to copy first, in this order: from, to.
    pub(super) copies: Vec<[u32; 2]>,
    pub(super) ids: Vec<u32>,
    pub(super) spans: Vec<Span>,
    /// The places in `ids` after which a token is drawn, and the uniform number of each.
    pub(super) rows: Vec<usize>,
    pub(super) uniform: Vec<f32>,
    pub(super) has_prefill: bool,
    /// For each span, its slot and its draft.
    owners: Vec<(usize, Vec<u32>)>,
}

impl Scheduler {
    pub(super) fn new(limits: Limits) -> Self {
        let episodes = (0..limits.slots).map(|_| Episode::default()).collect();
        Self { limits, pool: PagePool::new(limits.pages, limits.page_tokens), episodes, started: 0 }
    }

    pub(super) fn submit(&mut self, request: Request) {
        let (turn, Request { slot, ids, .. }) = (Turn::new(&request), request);
        let episode = &mut self.episodes[slot];
        let common = common_prefix(&episode.ids, &ids);
        if !episode.is_open || common < episode.ids.len() {
            self.started += 1;
            (episode.number, episode.ngrams) = (self.started, NgramIndex::default());
        }
        // The last token is always run, as its output gives the first draw.
        self.pool.truncate(&mut episode.table, common.min(ids.len() - 1));
        episode.turn = Some(turn);
        (episode.ids, episode.is_open) = (ids, true);
    }

    pub(super) fn close(&mut self, slot: usize) {
        self.episodes[slot].is_open = false;
    }

    /// Ends the unfinished turns, and returns what each has so far.
    pub(super) fn interrupt(&mut self) -> Vec<Completion> {
        let episodes = self.episodes.iter_mut().enumerate();
        episodes.filter_map(|(slot, own)| Some(own.turn.take()?.take(slot, &own.ids))).collect()
    }

    /// Closes every slot, and drops the turns that are unfinished.
    pub(super) fn close_all(&mut self) {
        self.episodes
            .iter_mut()
            .for_each(|episode| (episode.is_open, episode.turn) = (false, None));
    }

    /// Frees every page, as a new adapter requires. Unfinished turns are prefilled again.
    pub(super) fn clear_cache(&mut self) {
        self.episodes.iter_mut().for_each(|episode| self.pool.truncate(&mut episode.table, 0));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.episodes.iter().all(|episode| episode.turn.is_none())
    }

    /// The next step, which [`Scheduler::complete`] must follow. It must not be idle.
    pub(super) fn schedule(&mut self, stats: &mut EngineStats) -> Step {
        let mut order: Vec<usize> = (0..self.episodes.len()).collect();
        order.sort_by_key(|&slot| (self.episodes[slot].is_finished(), self.episodes[slot].number));
        let (mut step, mut ends) = self.admit(&order, stats);
        if ends.is_empty() {
            // Older episodes hold the cache while their tools run, and the device would be idle.
            order.sort_by_key(|&slot| self.episodes[slot].turn.is_none());
            (step, ends) = self.admit(&order, stats);
        }
        let new_tokens = |&(slot, end): &(usize, usize)| end - self.episodes[slot].table.tokens;
        let mut spare = self.limits.drafted_batch.saturating_sub(ends.iter().map(new_tokens).sum());
        for (index, &(slot, end)) in ends.iter().enumerate() {
            let draft = self.draft(slot, end, spare.div_ceil(ends.len() - index));
            spare -= draft.len();
            stats.drafted_tokens += draft.len();
            self.add_span(&mut step, slot, end, draft);
        }
        let used_tokens = (self.pool.capacity() - self.pool.free_pages()) * self.limits.page_tokens;
        stats.peak_cache_tokens = stats.peak_cache_tokens.max(used_tokens);
        stats.peak_episodes = stats.peak_episodes.max(ends.len());
        step
    }

    /// Takes the token and log-probability drawn for each of the step's rows.
    pub(super) fn complete(
        &mut self,
        step: &Step,
        mut drawn: &[(u32, f32)],
        stats: &mut EngineStats,
    ) -> Vec<Completion> {
        let mut completions = Vec::new();
        for (span, (slot, draft)) in step.spans.iter().zip(&step.owners) {
            let Episode { ids, table, turn: Some(turn), .. } = &mut self.episodes[*slot] else {
                continue;
            };
            if span.positions().end < ids.len() {
                self.pool.commit(table, &ids[..span.positions().end]);
                continue;
            }
            let own;
            (own, drawn) = drawn.split_at(1 + draft.len());
            // A draw counts only if the drafts before it are what was drawn in their places.
            let is_right = |(draft, (id, _)): &(&u32, &(u32, f32))| {
                *draft == id && !self.limits.stop_ids.contains(id)
            };
            let accepted = draft.iter().zip(own).take_while(is_right).count();
            ids.extend(own[..=accepted].iter().map(|(id, _)| id));
            turn.logprobs.extend(own[..=accepted].iter().map(|(_, logprob)| logprob));
            self.pool.commit(table, &ids[..ids.len() - 1]);
            stats.accepted_tokens += accepted;
            stats.sampled_tokens += accepted + 1;
            if let Some(completion) = turn.end(*slot, ids, &self.limits.stop_ids) {
                completions.push(completion);
                self.pool.truncate(table, usize::MAX);
                self.episodes[*slot].turn = None;
            }
        }
        completions
    }

    /// Gives pages to the turns in that order. Returns the slots that run, each with where it gets to.
    fn admit(&mut self, order: &[usize], stats: &mut EngineStats) -> (Step, Vec<(usize, usize)>) {
        let (mut step, mut ends, mut prefilling) = (Step::default(), Vec::new(), Vec::new());
        let (mut prefill_room, mut may_evict) = (self.limits.prefill_tokens, true);
        for (place, &slot) in order.iter().enumerate() {
            let Episode { ids, table, turn: Some(_), .. } = &mut self.episodes[slot] else {
                continue;
            };
            let (length, is_prefill) = (ids.len(), ids.len() - table.tokens > 1);
            if is_prefill {
                self.pool.share_pages(table, &ids[..length - 1]);
                if prefill_room == 0
                    || prefilling.iter().any(|&other| self.would_repeat(slot, other))
                {
                    continue;
                }
            }
            let missing = self.pool.missing(&self.episodes[slot].table, length);
            if missing > self.pool.free_pages() {
                // After one has failed, the younger ones would mostly fail too.
                may_evict = may_evict && self.evict(order.split_at(place + 1), missing, stats);
                if !may_evict {
                    continue;
                }
            }
            let Episode { ids, table, .. } = &mut self.episodes[slot];
            self.pool.reserve(table, length);
            let mut end = length;
            if is_prefill {
                step.copies.extend(self.pool.share_part(table, &ids[..length - 1]));
                end = end.min(table.tokens + prefill_room);
                prefill_room -= end - table.tokens;
                stats.prefilled_tokens += end - table.tokens;
                prefilling.push(slot);
            }
            ends.push((slot, end));
        }
        step.has_prefill = !prefilling.is_empty();
        (step, ends)
    }

    /// Whether it is worth waiting for what `other` is about to compute: half a page in common.
    fn would_repeat(&self, slot: usize, other: usize) -> bool {
        let (own, other) = (&self.episodes[slot], &self.episodes[other]);
        let end = own.table.tokens.max(other.table.tokens) + self.limits.page_tokens / 2;
        end < own.ids.len().min(other.ids.len()) && own.ids[..end] == other.ids[..end]
    }

    /// Frees that many pages from the last of `victims` on, or none if `kept` leave too few.
    fn evict(
        &mut self,
        (kept, victims): (&[usize], &[usize]),
        pages: usize,
        stats: &mut EngineStats,
    ) -> bool {
        let tables = kept.iter().map(|&slot| &self.episodes[slot].table);
        let kept: HashSet<u32> = tables.flat_map(|table| &table.pages).copied().collect();
        if kept.len() + pages > self.pool.capacity() {
            return false;
        }
        for &slot in victims.iter().rev() {
            let victim = &mut self.episodes[slot];
            let before = victim.table.tokens;
            while self.pool.free_pages() < pages
                && victim.table.pages.last().is_some_and(|page| !kept.contains(page))
            {
                self.pool.pop(&mut victim.table);
            }
            stats.evicted_tokens +=
                if victim.is_finished() { 0 } else { before - victim.table.tokens };
        }
        true
    }

    /// At most `most` tokens, for a sequence that draws in this step. It takes only free pages.
    fn draft(&mut self, slot: usize, end: usize, most: usize) -> Vec<u32> {
        let Episode { ids, table, ngrams, turn: Some(turn), .. } = &mut self.episodes[slot] else {
            return Vec::new();
        };
        let most =
            most.min(self.limits.draft_tokens).min(turn.max_tokens - turn.logprobs.len() - 1);
        if most == 0 || end < ids.len() {
            return Vec::new();
        }
        let mut draft = ngrams.draft(ids, most);
        draft.truncate(self.pool.reserve(table, end + draft.len()) - end);
        draft
    }

    fn add_span(&mut self, step: &mut Step, slot: usize, end: usize, draft: Vec<u32>) {
        let Episode { ids, table, turn: Some(turn), .. } = &mut self.episodes[slot] else { return };
        step.ids.extend(ids[table.tokens..end].iter().chain(&draft));
        if end == ids.len() {
            step.rows.extend(step.ids.len() - draft.len() - 1..step.ids.len());
            step.uniform.extend(turn.uniform().take(1 + draft.len()));
        }
        let (before, end) = (table.tokens, end + draft.len());
        let pages = table.pages[..end.div_ceil(self.limits.page_tokens)].to_vec();
        step.spans.push(Span { pages, before, tokens: end - before });
        step.owners.push((slot, draft));
    }
}

impl Episode {
    fn is_finished(&self) -> bool {
        !self.is_open && self.turn.is_none()
    }
}
