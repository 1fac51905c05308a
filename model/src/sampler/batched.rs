//! The transformers back end's generator: one batch that is padded at its start, as in `generate`.
//!
//! Its cache is the model's own, of any kind, so a row can leave the batch but none can join. When
//! more turns wait than run, the batch is prefilled anew with all of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;
use tch::Tensor;

use super::generator::{EngineState, Generator, Turn, UNPUBLISHED, draw};
use super::handle::{Completion, Request};
use crate::adapter::Adapter;
use crate::head::Head;
use crate::memory::BATCHED_PREFILL_TOKENS;
use crate::transformers::python::PythonBackbone;

pub(crate) struct Batched {
    python: Arc<dyn PythonBackbone>,
    head: Head,
    /// A copy, as the trainer goes on with its own. The inner `None` is the base.
    published: Option<Option<Adapter>>,
    /// The rows of the cache, which lacks the last token of each.
    rows: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

struct Sequence {
    slot: usize,
    ids: Vec<u32>,
    turn: Option<Turn>,
}

impl Batched {
    pub(crate) fn new(python: Arc<dyn PythonBackbone>, head: Head) -> Self {
        Self { python, head, published: None, rows: Vec::new(), waiting: VecDeque::new() }
    }

    fn running(&self) -> impl Iterator<Item = &Sequence> {
        self.rows.iter().filter(|row| row.turn.is_some())
    }

    /// How many of the waiting turns fit the cache beside those that run, however long all get.
    fn room(&self, cache_tokens: usize) -> usize {
        let (mut width, mut to_come) = (0, 0);
        let fits = |(before, Sequence { ids, turn, .. }): &(usize, &Sequence)| {
            let left = turn.as_ref().map_or(0, |turn| turn.max_tokens - turn.logprobs.len());
            (width, to_come) = (width.max(ids.len()), to_come.max(left));
            *before == 0 || (before + 1) * (width + to_come) <= cache_tokens
        };
        let fitting = self.running().chain(&self.waiting).enumerate().take_while(fits).count();
        fitting.saturating_sub(self.running().count())
    }

    /// The final state of each row's last token.
    fn prefill(&self) -> Tensor {
        let width = self.rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        let paddings = self.rows.iter().map(|row| width - row.ids.len());
        let padded = self.rows.iter().zip(paddings.clone()).flat_map(|(row, padding)| {
            std::iter::repeat_n(0, padding).chain(row.ids.iter().copied())
        });
        let ids = self.head.runtime.indices(padded).view([-1, width as i64]);
        // Recurrent layers take a single column for a decoding step, which has no padding.
        let columns = (BATCHED_PREFILL_TOKENS / self.rows.len()).max(2);
        let paddings = self.head.runtime.indices(paddings);
        self.python.tensor("prefill", &[&ids, &paddings], json!({"columns": columns}))
    }

    /// The same from the cache, of which those rows are kept.
    fn decode(&self, kept: Vec<usize>) -> Tensor {
        let ids = self.rows.iter().filter_map(|row| row.ids.last().copied());
        let (ids, kept) = (self.head.runtime.indices(ids), self.head.runtime.indices(kept));
        self.python.tensor("decode", &[&ids, &kept], json!({}))
    }
}

impl Generator for Batched {
    fn publish(&mut self, adapter: Option<&Adapter>, _: &EngineState) {
        self.published = Some(adapter.map(Adapter::copy));
    }

    fn sleep(&mut self) {
        self.published = None;
    }

    fn start(&mut self, _: &mut EngineState) -> Result<()> {
        self.python.set_adapter(self.published.as_ref().context(UNPUBLISHED)?.as_ref());
        Ok(())
    }

    fn submit(&mut self, request: Request) {
        let (turn, Request { slot, ids, .. }) = (Some(Turn::new(&request)), request);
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
        let (EngineState { settings, stats, .. }, started) = (state, Instant::now());
        let kept: Vec<_> = (0..self.rows.len()).filter(|&i| self.rows[i].turn.is_some()).collect();
        let joining = self.room(settings.cache_tokens);
        let is_prefill = joining > kept.len();
        self.rows.retain(|row| row.turn.is_some());
        self.rows.extend(self.waiting.drain(..if is_prefill { joining } else { 0 }));
        let states = if is_prefill { self.prefill() } else { self.decode(kept) };
        let turns = self.rows.iter_mut().flat_map(|row| &mut row.turn);
        let uniform: Vec<f32> = turns.flat_map(|turn| turn.uniform().next()).collect();
        let drawn = draw(&self.head, &states, &uniform, settings)?;

        let tokens = self.rows.iter().map(|row| row.ids.len()).sum();
        (stats.steps, stats.sampled_tokens) = (stats.steps + 1, stats.sampled_tokens + drawn.len());
        stats.peak_episodes = stats.peak_episodes.max(drawn.len());
        stats.peak_cache_tokens = stats.peak_cache_tokens.max(tokens);
        if is_prefill {
            stats.prefilled_tokens += tokens;
        } else {
            stats.decode_tokens += drawn.len();
            stats.decode_seconds += started.elapsed().as_secs_f64();
        }
        let extend = |(row, (id, logprob)): (&mut Sequence, (u32, f32))| {
            let turn = row.turn.as_mut()?;
            row.ids.push(id);
            turn.logprobs.push(logprob);
            turn.end(row.slot, &row.ids, &settings.stop_ids).inspect(|_| row.turn = None)
        };
        Ok(self.rows.iter_mut().zip(drawn).filter_map(extend).collect())
    }

    fn interrupt(&mut self) -> Vec<Completion> {
        let all = self.rows.iter_mut().chain(&mut self.waiting);
        all.filter_map(|row| Some(row.turn.take()?.take(row.slot, &row.ids))).collect()
    }

    fn stop(&mut self, _: bool) {
        self.rows.clear();
        self.waiting.clear();
        let _ = self.python.call("drop_cache", &[], json!({}));
    }
}
