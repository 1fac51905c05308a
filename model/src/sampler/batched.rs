//! The transformers backend's generator: one left-padded batch, as in transformers' `generate`.
//!
//! The cache is the model's own and may be of any kind, so a row can leave the batch but none can
//! join it. When more turns could join than are running, the batch is prefilled anew with all of
//! them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;
use tch::Tensor;

use super::generator::{DrawnToken, EngineState, Generator, Turn, UNPUBLISHED, draw};
use super::handle::{Completion, Request};
use crate::adapter::Adapter;
use crate::head::Head;
use crate::memory::BATCHED_PREFILL_TOKENS;
use crate::transformers::python::PythonBackbone;

pub(crate) struct BatchedGenerator {
    python: Arc<dyn PythonBackbone>,
    head: Head,
    published: Option<Published>,
    /// The batch, in the order of the cache's rows. The cache lacks the last token of each row.
    rows: Vec<Sequence>,
    /// Turns that wait for the next prefill.
    waiting: VecDeque<Sequence>,
}

/// The policy to sample from.
struct Published {
    /// A copy, since the trainer goes on updating its own adapter. `None` is the base model.
    adapter: Option<Adapter>,
}

struct Sequence {
    slot: usize,
    /// The context, and then what has been sampled.
    ids: Vec<u32>,
    /// `None` once the turn has ended. The next step then drops the row.
    turn: Option<Turn>,
}

impl BatchedGenerator {
    pub(crate) fn new(python: Arc<dyn PythonBackbone>, head: Head) -> Self {
        Self { python, head, published: None, rows: Vec::new(), waiting: VecDeque::new() }
    }

    fn running(&self) -> impl Iterator<Item = &Sequence> {
        self.rows.iter().filter(|row| row.turn.is_some())
    }

    /// How many waiting turns fit into the cache beside the running ones, even if all of them reach
    /// their token limits. A batch of one row always fits.
    fn turns_that_can_join(&self, cache_tokens: usize) -> usize {
        let mut width = 0;
        let mut most_remaining = 0;
        let mut rows: usize = 0;

        for sequence in self.running().chain(&self.waiting) {
            let remaining = sequence.turn.as_ref().map_or(0, Turn::remaining_tokens);
            width = width.max(sequence.ids.len());
            most_remaining = most_remaining.max(remaining);
            if rows > 0 && (rows + 1) * (width + most_remaining) > cache_tokens {
                break;
            }
            rows += 1;
        }
        rows.saturating_sub(self.running().count())
    }

    /// Drops the rows whose turns have ended. Returns the indices that the other rows had.
    fn drop_ended_rows(&mut self) -> Vec<usize> {
        let kept = (0..self.rows.len()).filter(|&index| self.rows[index].turn.is_some()).collect();
        self.rows.retain(|row| row.turn.is_some());
        kept
    }

    /// Runs all rows into a new cache. Returns each row's last final state, `[rows, hidden]`.
    fn prefill(&self) -> Tensor {
        let width = self.rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        let mut ids = Vec::new();
        let mut paddings = Vec::new();
        for row in &self.rows {
            let padding = width - row.ids.len();
            ids.extend(std::iter::repeat_n(0, padding));
            ids.extend_from_slice(&row.ids);
            paddings.push(padding);
        }

        let ids = self.head.runtime.indices(ids).view([-1, width as i64]);
        let paddings = self.head.runtime.indices(paddings);
        // Recurrent layers would mistake a chunk of one column for a decoding step, which has no
        // padding.
        let columns = (BATCHED_PREFILL_TOKENS / self.rows.len()).max(2);
        self.python.run_for_tensor("prefill", &[&ids, &paddings], json!({"columns": columns}))
    }

    /// Cuts the cache down to its `kept` rows, and runs each row's last token. Returns the final
    /// states, `[rows, hidden]`.
    fn decode(&self, kept: Vec<usize>) -> Tensor {
        let last_ids = self.rows.iter().filter_map(|row| row.ids.last().copied());
        let ids = self.head.runtime.indices(last_ids);
        let kept = self.head.runtime.indices(kept);
        self.python.run_for_tensor("decode", &[&ids, &kept], json!({}))
    }

    /// Appends a drawn token to each row. Returns the completions of the turns that this ends.
    fn append(&mut self, drawn: Vec<DrawnToken>, stop_ids: &[u32]) -> Vec<Completion> {
        let mut completions = Vec::new();
        for (row, (id, logprob)) in self.rows.iter_mut().zip(drawn) {
            let Some(turn) = &mut row.turn else { continue };
            row.ids.push(id);
            turn.logprobs.push(logprob);

            if turn.has_ended(&row.ids, stop_ids) {
                completions.extend(row.end_turn());
            }
        }
        completions
    }
}

impl Sequence {
    fn end_turn(&mut self) -> Option<Completion> {
        Some(self.turn.take()?.into_completion(self.slot, &self.ids))
    }
}

impl Generator for BatchedGenerator {
    fn publish(&mut self, adapter: Option<&Adapter>, _: &EngineState) {
        self.published = Some(Published { adapter: adapter.map(Adapter::copy) });
    }

    fn sleep(&mut self) {
        self.published = None;
    }

    fn start(&mut self, _: &mut EngineState) -> Result<()> {
        let published = self.published.as_ref().context(UNPUBLISHED)?;
        self.python.set_adapter(published.adapter.as_ref());
        Ok(())
    }

    fn submit(&mut self, request: Request) {
        let turn = Some(Turn::new(&request));
        let Request { slot, ids, .. } = request;

        // A request that continues a row exactly where it stopped needs no prefill.
        match self.rows.iter_mut().find(|row| row.slot == slot && row.ids == ids) {
            Some(row) => row.turn = turn,
            None => self.waiting.push_back(Sequence { slot, ids, turn }),
        }
    }

    fn close(&mut self, _: usize) {}

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running().next().is_none()
    }

    fn step(&mut self, state: &mut EngineState) -> Result<Vec<Completion>> {
        let EngineState { settings, stats, .. } = state;
        let started = Instant::now();

        let kept = self.drop_ended_rows();
        let joining = self.turns_that_can_join(settings.cache_tokens);
        let is_prefill = joining > kept.len();
        let states = if is_prefill {
            self.rows.extend(self.waiting.drain(..joining));
            self.prefill()
        } else {
            self.decode(kept)
        };

        let turns = self.rows.iter_mut().filter_map(|row| row.turn.as_mut());
        let uniforms: Vec<f32> = turns.filter_map(|turn| turn.uniforms().next()).collect();
        let drawn = draw(&self.head, &states, &uniforms, settings)?;

        let batch_tokens = self.rows.iter().map(|row| row.ids.len()).sum();
        stats.steps += 1;
        stats.episode_steps += drawn.len();
        stats.sampled_tokens += drawn.len();
        stats.peak_episodes = stats.peak_episodes.max(drawn.len());
        stats.peak_cache_tokens = stats.peak_cache_tokens.max(batch_tokens);
        if is_prefill {
            stats.prefilled_tokens += batch_tokens;
        } else {
            stats.decode_tokens += drawn.len();
            stats.decode_seconds += started.elapsed().as_secs_f64();
        }

        Ok(self.append(drawn, &settings.stop_ids))
    }

    fn interrupt(&mut self) -> Vec<Completion> {
        self.rows.iter_mut().chain(&mut self.waiting).filter_map(Sequence::end_turn).collect()
    }

    fn stop(&mut self, _: bool) {
        self.rows.clear();
        self.waiting.clear();
        let _ = self.python.call("drop_cache", &[], json!({}));
    }
}
