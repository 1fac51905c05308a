//! The loop on the model's thread. Each step is one batch: the next token of every sequence that
//! is writing, and a share of the context of those that are still reading. Requests join between
//! steps, so one episode's tool call holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, Sender, TryRecvError};

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Kind, Tensor};

use crate::adapter::{Adapter, LowRank};
use crate::cache::{Cache, Span, common_prefix};
use crate::decoder::Decoder;
use crate::sampler::{Completion, Request, Sampling};

/// The most context tokens in one step. It bounds activations and attention masks.
pub(crate) const CONTEXT_PER_STEP: usize = 512;
/// A sequence waits a step if another is about to compute this many of its tokens.
const WORTH_WAITING: usize = 32;

pub(crate) enum Message {
    Request(Request, Sender<Completion>),
    Close(usize),
}

struct Sequence {
    /// The context, and then what has been sampled.
    ids: Vec<u32>,
    max_tokens: usize,
    random: ChaCha8Rng,
    completion: Completion,
    reply: Sender<Completion>,
}

pub(crate) struct Engine<'a> {
    decoder: &'a Decoder,
    lora: Option<Vec<Vec<LowRank>>>,
    sampling: Sampling,
    cache: Cache<'a>,
    /// By slot. They join before the next step, in that order whatever the order of their coming.
    arrived: BTreeMap<usize, Sequence>,
    active: BTreeMap<usize, Sequence>,
    /// The open slots that have no request.
    silent: BTreeSet<usize>,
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
        Ok(Self {
            decoder,
            lora: adapter.map(arrange),
            sampling,
            cache: Cache::new(decoder, sampling.slots, sampling.max_tokens)?,
            arrived: BTreeMap::new(),
            active: BTreeMap::new(),
            silent: (0..sampling.slots).collect(),
        })
    }

    /// Serves until the sender is gone, and then drops what is unfinished.
    pub(crate) fn serve(mut self, messages: Receiver<Message>) -> Result<()> {
        let _guard = tch::no_grad_guard();
        loop {
            let is_idle = self.arrived.is_empty() && self.active.is_empty();
            let message = if is_idle || (self.sampling.lockstep && !self.silent.is_empty()) {
                messages.recv().map_err(TryRecvError::from)
            } else {
                messages.try_recv()
            };
            match message {
                Ok(Message::Request(request, reply)) => self.receive(request, reply),
                Ok(Message::Close(slot)) => drop(self.silent.remove(&slot)),
                Err(TryRecvError::Empty) => self.step()?,
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
        }
    }

    fn receive(&mut self, request: Request, reply: Sender<Completion>) {
        let Request { slot, seed, ids, max_tokens } = request;
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(ids.len() as u64);
        let completion = Completion { slot, ..Completion::default() };
        self.silent.remove(&slot);
        self.arrived.insert(slot, Sequence { ids, max_tokens, random, completion, reply });
    }

    fn step(&mut self) -> Result<()> {
        for (slot, sequence) in std::mem::take(&mut self.arrived) {
            // The last token is always run, as its output gives the first sample.
            self.cache.adopt(slot, &sequence.ids[..sequence.ids.len() - 1]);
            self.active.insert(slot, sequence);
        }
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
        let writers = self.active.iter_mut().filter(|(slot, _)| writing.contains(slot));
        let mut writers: Vec<&mut Sequence> = writers.map(|(_, sequence)| sequence).collect();
        let uniform: Vec<f32> = writers.iter_mut().map(|writer| writer.random.random()).collect();
        for (writer, (id, logprob)) in
            writers.iter_mut().zip(draw(&logits, &uniform, &self.sampling)?)
        {
            writer.ids.push(id);
            writer.completion.ids.push(id);
            writer.completion.logprobs.push(logprob);
        }
        let is_done = |_: &usize, sequence: &mut Sequence| {
            let ids = &sequence.completion.ids;
            ids.len() == sequence.max_tokens || ids.last() == Some(&self.sampling.stop_id)
        };
        for (slot, sequence) in self.active.extract_if(.., is_done) {
            self.silent.insert(slot);
            let _ = sequence.reply.send(sequence.completion);
        }
        Ok(())
    }
}

/// Chooses the tokens of the next step.
fn plan<'a>(active: &'a BTreeMap<usize, Sequence>, cache: &mut Cache) -> Vec<Span<'a>> {
    let mut spans = Vec::new();
    let mut reading: Vec<&[u32]> = Vec::new();
    let mut room = CONTEXT_PER_STEP;
    for (&slot, Sequence { ids, .. }) in active {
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
