//! The loop on the model's thread. Each step is one batch: the next token of every sequence that
//! is writing, and a share of the context of those that are still reading. Requests join between
//! steps, so one episode's tool call holds up no other.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, ensure};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use tch::{Kind, Tensor};

use crate::adapter::{Adapter, LowRank};
use crate::cache::{Cache, Span, common_prefix};
use crate::decoder::Decoder;
use crate::sampler::{Completion, Sampling};

/// The most context tokens in one step. It bounds activations and attention masks.
const CONTEXT_PER_STEP: usize = 512;
/// A sequence waits a step if another is about to compute this many of its tokens.
const WORTH_WAITING: usize = 32;

pub(crate) struct Request {
    pub(crate) slot: usize,
    /// The context, and then what has been sampled.
    pub(crate) ids: Vec<u32>,
    pub(crate) max_tokens: usize,
    pub(crate) random: ChaCha8Rng,
    pub(crate) completion: Completion,
    pub(crate) reply: Sender<Completion>,
}

pub(crate) struct Engine<'a> {
    decoder: &'a Decoder,
    lora: Option<Vec<Vec<LowRank>>>,
    sampling: Sampling,
    cache: Cache<'a>,
    active: BTreeMap<usize, Request>,
}

impl<'a> Engine<'a> {
    pub(crate) fn new(
        decoder: &'a Decoder,
        adapter: Option<&Adapter>,
        sampling: Sampling,
    ) -> Result<Self> {
        let arrange = |adapter: &Adapter| {
            (0..decoder.layers.len()).map(|i| adapter.arrange(&adapter.layer_values(i))).collect()
        };
        let cache = Cache::new(decoder, sampling.slots, sampling.max_tokens)?;
        Ok(Self { decoder, lora: adapter.map(arrange), sampling, cache, active: BTreeMap::new() })
    }

    /// Serves until every sender is gone.
    pub(crate) fn serve(mut self, requests: Receiver<Request>) -> Result<()> {
        let _guard = tch::no_grad_guard();
        while let Ok(first) = requests.recv() {
            self.admit(first);
            while !self.active.is_empty() {
                requests.try_iter().for_each(|request| self.admit(request));
                self.step()?;
            }
        }
        Ok(())
    }

    fn admit(&mut self, request: Request) {
        // The last token is always run, as its output gives the first sample.
        self.cache.adopt(request.slot, &request.ids[..request.ids.len() - 1]);
        self.active.insert(request.slot, request);
    }

    fn step(&mut self) -> Result<()> {
        let spans = plan(&self.active, &mut self.cache);
        let states = self.cache.extend(&spans, self.lora.as_deref());
        let (mut writing, mut rows, mut end) = (Vec::new(), Vec::new(), 0);
        for span in &spans {
            end += span.ids.len();
            if self.cache.len(span.slot) == self.active[&span.slot].ids.len() {
                writing.push(span.slot);
                rows.push(end - 1);
            }
        }
        if writing.is_empty() {
            return Ok(());
        }
        let states = states.index_select(0, &self.decoder.runtime.indices(rows));
        let logits = self.decoder.logits(&self.decoder.final_norm(&states));
        let mut writers: Vec<&mut Request> =
            self.active.values_mut().filter(|request| writing.contains(&request.slot)).collect();
        let uniform: Vec<f32> = writers.iter_mut().map(|request| request.random.random()).collect();
        for (request, (id, logprob)) in
            writers.iter_mut().zip(draw(&logits, &uniform, &self.sampling)?)
        {
            request.ids.push(id);
            request.completion.ids.push(id);
            request.completion.logprobs.push(logprob);
        }
        let is_done = |_: &usize, request: &mut Request| {
            let ids = &request.completion.ids;
            ids.len() == request.max_tokens || ids.last() == Some(&self.sampling.stop_id)
        };
        for (_, request) in self.active.extract_if(.., is_done) {
            let _ = request.reply.send(request.completion);
        }
        Ok(())
    }
}

/// Chooses the tokens of the next step.
fn plan<'a>(active: &'a BTreeMap<usize, Request>, cache: &mut Cache) -> Vec<Span<'a>> {
    let mut spans = Vec::new();
    let mut reading: Vec<&[u32]> = Vec::new();
    let mut room = CONTEXT_PER_STEP;
    for (&slot, Request { ids, .. }) in active {
        let mut end = ids.len();
        if end - cache.len(slot) > 1 {
            cache.adopt(slot, &ids[..end - 1]);
            let worth = cache.len(slot) + WORTH_WAITING;
            if room == 0 || reading.iter().any(|other| common_prefix(other, ids) >= worth) {
                continue;
            }
            end = end.min(cache.len(slot) + room);
            room -= end - cache.len(slot);
            reading.push(ids);
        }
        spans.push(Span { slot, ids: &ids[cache.len(slot)..end] });
    }
    spans
}

/// A token for each row, found by inverting the cumulative distribution at a uniform number, and
/// its log-probability. The randomness comes from Rust, so each sequence has its own stream.
fn draw(logits: &Tensor, uniform: &[f32], sampling: &Sampling) -> Result<Vec<(u32, f32)>> {
    let greedy = sampling.temperature == 0.0;
    let logprobs = (logits / if greedy { 1.0 } else { sampling.temperature }).log_softmax(-1, None);
    let ids = if greedy {
        logprobs.argmax(-1, true)
    } else {
        let cumulative = logprobs.exp().cumsum(-1, Kind::Float);
        let last = cumulative.size()[1] - 1;
        let points = Tensor::from_slice(uniform).to(logits.device()).unsqueeze(1);
        (points * cumulative.narrow(1, last, 1))
            .searchsorted(&cumulative, false, true, "right", None::<Tensor>)
            .clamp_max(last)
    };
    // One transfer from the device for both. fp32 holds ids below 2^24 exactly.
    let both = Tensor::cat(&[ids.to_kind(Kind::Float), logprobs.gather(1, &ids, false)], 1);
    let both = Vec::<f32>::try_from(both.flatten(0, -1))?;
    ensure!(both.iter().all(|x| !x.is_nan()), "the model's output is not a number");
    Ok(both.chunks(2).map(|pair| (pair[0] as u32, pair[1])).collect())
}
