//! Continuous batching over a paged KV cache. A step runs the next token of each sequence that is
//! decoding, a chunk of the sequences in prefill, and draft tokens while the batch has room.
//!
//! Older episodes go first. When pages run out, an episode evicts the pages of finished episodes,
//! and then those of the youngest episodes, which prefill them again later. So the oldest episode
//! always runs, and none starves.

use arc_ops::Span;

use super::drafts::NgramIndex;
use super::generator::{DrawnToken, Turn};
use super::handle::{Completion, Request};
use super::pages::{PageCopy, PagePool, PageTable, common_prefix_length};
use super::settings::StopIds;
use super::stats::EngineStats;

#[derive(Clone, Copy, Debug)]
pub(super) struct SchedulerLimits {
    pub(super) slots: usize,
    /// The cache's pages. They must be enough for the longest sequence.
    pub(super) pages: usize,
    pub(super) page_tokens: usize,
    /// The most prefill tokens in a step, for all sequences together.
    pub(super) prefill_tokens: usize,
    /// The most draft tokens in a step, for each sequence.
    pub(super) draft_tokens: usize,
    /// Drafts fill a step up to this many tokens.
    pub(super) drafted_batch: usize,
    pub(super) stop_ids: StopIds,
}

pub(super) struct Scheduler {
    limits: SchedulerLimits,
    pub(super) pool: PagePool,
    /// By slot.
    pub(super) sequences: Vec<Sequence>,
    episodes_started: u64,
}

/// The tokens and pages of the episode in one slot.
#[derive(Default)]
pub(super) struct Sequence {
    /// The context, and then what has been sampled.
    ids: Vec<u32>,
    pub(super) table: PageTable,
    /// See [`Request::priority`].
    priority: u64,
    /// The episode's number in the order of starting.
    start_order: u64,
    /// Whether more requests may come. A closed sequence keeps its pages for other sequences to
    /// share, until they are evicted.
    is_open: bool,
    /// `None` between requests, as while the episode's tool runs.
    turn: Option<Turn>,
    ngrams: NgramIndex,
}

/// One forward pass.
#[derive(Default)]
pub(super) struct Step {
    /// The pages to copy before the pass, in this order.
    pub(super) copies: Vec<PageCopy>,
    /// The tokens of all spans, end to end.
    pub(super) ids: Vec<u32>,
    /// One for each sequence in the step.
    pub(super) spans: Vec<Span>,
    /// The indices in `ids` of the tokens after which a token is drawn.
    pub(super) draw_indices: Vec<usize>,
    /// The uniform random number for each draw.
    pub(super) uniforms: Vec<f32>,
    pub(super) has_prefill: bool,
    /// One for each span.
    owners: Vec<SpanOwner>,
}

struct SpanOwner {
    slot: usize,
    /// The span's last tokens, which are only guesses.
    draft: Vec<u32>,
}

/// The sequences that have been given pages for a step.
#[derive(Default)]
struct Admission {
    chunks: Vec<Chunk>,
    copies: Vec<PageCopy>,
    /// The slots whose chunks are prefill.
    prefilling: Vec<usize>,
}

/// The tokens that one sequence runs in a step, without drafts: from its first token that is not in
/// the cache up to `end`.
#[derive(Clone, Copy)]
struct Chunk {
    slot: usize,
    end: usize,
}

impl Scheduler {
    pub(super) fn new(limits: SchedulerLimits) -> Self {
        Self {
            limits,
            pool: PagePool::new(limits.pages, limits.page_tokens),
            sequences: (0..limits.slots).map(|_| Sequence::default()).collect(),
            episodes_started: 0,
        }
    }

    /// Starts a turn. The slot keeps the pages that the request has in common with its last
    /// context.
    pub(super) fn submit(&mut self, request: Request) {
        let sequence = &mut self.sequences[request.slot];
        let common = common_prefix_length(&sequence.ids, &request.ids);

        let continues_episode = sequence.is_open && common == sequence.ids.len();
        if !continues_episode {
            self.episodes_started += 1;
            sequence.start_order = self.episodes_started;
            sequence.ngrams = NgramIndex::default();
        }

        // The last token is always run, as its output gives the first draw.
        self.pool.truncate(&mut sequence.table, common.min(request.ids.len() - 1));
        sequence.turn = Some(Turn::new(&request));
        sequence.ids = request.ids;
        sequence.priority = request.priority;
        sequence.is_open = true;
    }

    pub(super) fn close(&mut self, slot: usize) {
        self.sequences[slot].is_open = false;
    }

    /// Ends the unfinished turns, and returns what each has sampled so far.
    pub(super) fn interrupt(&mut self) -> Vec<Completion> {
        let sequences = self.sequences.iter_mut().enumerate();
        sequences.filter_map(|(slot, sequence)| sequence.end_turn(slot)).collect()
    }

    /// Closes every slot, and drops the unfinished turns.
    pub(super) fn close_all(&mut self) {
        for sequence in &mut self.sequences {
            sequence.is_open = false;
            sequence.turn = None;
        }
    }

    /// Frees every page, as a new adapter requires. Unfinished turns are prefilled again.
    pub(super) fn clear_cache(&mut self) {
        for sequence in &mut self.sequences {
            self.pool.truncate(&mut sequence.table, 0);
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.sequences.iter().all(|sequence| sequence.turn.is_none())
    }

    /// Plans the next step. The scheduler must not be idle, and [`Scheduler::complete`] must
    /// follow.
    pub(super) fn schedule(&mut self, stats: &mut EngineStats) -> Step {
        let mut by_priority: Vec<usize> = (0..self.sequences.len()).collect();
        by_priority.sort_by_key(|&slot| {
            let sequence = &self.sequences[slot];
            (sequence.is_finished(), sequence.priority, sequence.start_order)
        });

        let mut admission = self.admit(&by_priority, stats);
        if admission.chunks.is_empty() {
            // Older episodes hold the cache while their tools run, and the device would be idle. So
            // for this step, every episode with a turn outranks them.
            by_priority.sort_by_key(|&slot| self.sequences[slot].turn.is_none());
            admission = self.admit(&by_priority, stats);
        }
        let Admission { chunks, copies, prefilling } = admission;
        let mut step = Step { copies, has_prefill: !prefilling.is_empty(), ..Step::default() };

        // The room that is left in the batch is divided evenly among the chunks' drafts.
        let chunk_tokens = |chunk: &Chunk| chunk.end - self.sequences[chunk.slot].table.tokens;
        let batch_tokens: usize = chunks.iter().map(chunk_tokens).sum();
        let mut draft_room = self.limits.drafted_batch.saturating_sub(batch_tokens);
        for (index, &chunk) in chunks.iter().enumerate() {
            let draft = self.draft(chunk, draft_room.div_ceil(chunks.len() - index));
            draft_room -= draft.len();
            stats.drafted_tokens += draft.len();
            self.add_span(&mut step, chunk, draft);
        }

        let used_pages = self.pool.capacity() - self.pool.free_pages();
        stats.episode_steps += chunks.len();
        stats.peak_cache_tokens = stats.peak_cache_tokens.max(used_pages * self.limits.page_tokens);
        stats.peak_episodes = stats.peak_episodes.max(chunks.len());
        step
    }

    /// Records a step that has run. `drawn` has a token for each of the step's `draw_indices`.
    /// Returns the completions of the turns that the step ended.
    pub(super) fn complete(
        &mut self,
        step: &Step,
        mut drawn: &[DrawnToken],
        stats: &mut EngineStats,
    ) -> Vec<Completion> {
        let mut completions = Vec::new();
        for (span, SpanOwner { slot, draft }) in step.spans.iter().zip(&step.owners) {
            let sequence = &mut self.sequences[*slot];
            let Sequence { ids, table, turn: Some(turn), .. } = sequence else { continue };

            let span_end = span.positions().end;
            if span_end < ids.len() {
                // The prefill is unfinished, so nothing was drawn for this span.
                self.pool.commit(table, &ids[..span_end]);
                continue;
            }

            let (own_draws, later_draws) = drawn.split_at(1 + draft.len());
            drawn = later_draws;
            let accepted = accepted_draft_tokens(draft, own_draws, &self.limits.stop_ids);
            for &(id, logprob) in &own_draws[..=accepted] {
                ids.push(id);
                turn.logprobs.push(logprob);
            }
            // The last drawn token has not been run yet.
            self.pool.commit(table, &ids[..ids.len() - 1]);
            stats.accepted_tokens += accepted;
            stats.sampled_tokens += accepted + 1;

            if turn.has_ended(ids, &self.limits.stop_ids) {
                // This keeps every token, and gives up the pages that were reserved for drafts.
                self.pool.truncate(table, usize::MAX);
                completions.extend(sequence.end_turn(*slot));
            }
        }
        completions
    }

    /// Gives pages to the sequences that have a turn, in the order of `by_priority`.
    fn admit(&mut self, by_priority: &[usize], stats: &mut EngineStats) -> Admission {
        let mut admission = Admission::default();
        let mut prefill_room = self.limits.prefill_tokens;
        let mut may_evict = true;

        for (rank, &slot) in by_priority.iter().enumerate() {
            let Sequence { ids, table, turn: Some(_), .. } = &mut self.sequences[slot] else {
                continue;
            };
            let length = ids.len();
            let is_prefill = length - table.tokens > 1;
            if is_prefill {
                self.pool.share_full_pages(table, &ids[..length - 1]);
                let would_repeat = |&other: &usize| self.would_repeat_prefill(slot, other);
                if prefill_room == 0 || admission.prefilling.iter().any(would_repeat) {
                    continue;
                }
            }

            let missing_pages = self.pool.missing_pages(&self.sequences[slot].table, length);
            if missing_pages > self.pool.free_pages() {
                // Once an eviction has failed, those of younger episodes would mostly fail too.
                let (protected, victims) = by_priority.split_at(rank + 1);
                may_evict = may_evict && self.evict(protected, victims, missing_pages, stats);
                if !may_evict {
                    continue;
                }
            }

            let Sequence { ids, table, .. } = &mut self.sequences[slot];
            self.pool.reserve(table, length);
            let mut end = length;
            if is_prefill {
                admission.copies.extend(self.pool.copy_partial_page(table, &ids[..length - 1]));
                end = end.min(table.tokens + prefill_room);
                prefill_room -= end - table.tokens;
                stats.prefilled_tokens += end - table.tokens;
                admission.prefilling.push(slot);
            }
            admission.chunks.push(Chunk { slot, end });
        }
        admission
    }

    /// Whether the sequence in `slot` should wait, and then share what the sequence in `other_slot`
    /// is about to prefill. That pays if the two have at least another half page in common.
    fn would_repeat_prefill(&self, slot: usize, other_slot: usize) -> bool {
        let own = &self.sequences[slot];
        let other = &self.sequences[other_slot];
        let end = own.table.tokens.max(other.table.tokens) + self.limits.page_tokens / 2;
        end < own.ids.len().min(other.ids.len()) && own.ids[..end] == other.ids[..end]
    }

    /// Takes pages from the `victims` slots, last slot first, until `needed_pages` are free. If the
    /// `protected` slots leave too few pages for that, it takes none and returns false.
    fn evict(
        &mut self,
        protected: &[usize],
        victims: &[usize],
        needed_pages: usize,
        stats: &mut EngineStats,
    ) -> bool {
        // A full cache comes here at every step, so this avoids hashing thousands of pages.
        let mut is_protected = vec![false; self.pool.capacity() + 1];
        for &page in protected.iter().flat_map(|&slot| &self.sequences[slot].table.pages) {
            is_protected[page as usize] = true;
        }
        let protected_pages = is_protected.iter().filter(|&&is_protected| is_protected).count();
        if protected_pages + needed_pages > self.pool.capacity() {
            return false;
        }

        for &slot in victims.iter().rev() {
            let victim = &mut self.sequences[slot];
            let tokens_before = victim.table.tokens;
            while self.pool.free_pages() < needed_pages
                && victim.table.pages.last().is_some_and(|&page| !is_protected[page as usize])
            {
                self.pool.pop(&mut victim.table);
            }
            if !victim.is_finished() {
                stats.evicted_tokens += tokens_before - victim.table.tokens;
            }
        }
        true
    }

    /// At most `room` draft tokens to follow `chunk`, if the chunk reaches the end of its sequence.
    /// A draft takes only free pages, and never evicts.
    fn draft(&mut self, chunk: Chunk, room: usize) -> Vec<u32> {
        let Sequence { ids, table, ngrams, turn: Some(turn), .. } = &mut self.sequences[chunk.slot]
        else {
            return Vec::new();
        };
        // The step samples one token more than it accepts of the draft.
        let max_tokens = room.min(self.limits.draft_tokens).min(turn.remaining_tokens() - 1);
        if max_tokens == 0 || chunk.end < ids.len() {
            return Vec::new();
        }

        let mut draft = ngrams.draft(ids, max_tokens);
        let capacity = self.pool.reserve(table, chunk.end + draft.len());
        draft.truncate(capacity - chunk.end);
        draft
    }

    /// Adds a chunk and its draft to `step`.
    fn add_span(&mut self, step: &mut Step, Chunk { slot, end }: Chunk, draft: Vec<u32>) {
        let Sequence { ids, table, turn: Some(turn), .. } = &mut self.sequences[slot] else {
            return;
        };
        step.ids.extend(&ids[table.tokens..end]);
        step.ids.extend(&draft);

        if end == ids.len() {
            // One draw follows the sequence's last token, and one follows each draft token.
            let draws = 1 + draft.len();
            step.draw_indices.extend(step.ids.len() - draws..step.ids.len());
            step.uniforms.extend(turn.uniforms().take(draws));
        }

        let span_end = end + draft.len();
        let pages = table.pages[..span_end.div_ceil(self.limits.page_tokens)].to_vec();
        step.spans.push(Span { pages, before: table.tokens, tokens: span_end - table.tokens });
        step.owners.push(SpanOwner { slot, draft });
    }
}

impl Sequence {
    fn is_finished(&self) -> bool {
        !self.is_open && self.turn.is_none()
    }

    fn end_turn(&mut self, slot: usize) -> Option<Completion> {
        Some(self.turn.take()?.into_completion(slot, &self.ids))
    }
}

/// How many of the draft's first tokens equal the tokens that were drawn at their positions, up to
/// any stop token. Only the draws after accepted tokens saw the right context.
fn accepted_draft_tokens(draft: &[u32], drawn: &[DrawnToken], stop_ids: &[u32]) -> usize {
    let pairs = draft.iter().zip(drawn);
    pairs.take_while(|&(guess, (id, _))| guess == id && !stop_ids.contains(id)).count()
}
