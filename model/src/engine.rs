//! The continuous batching loop, on the model's thread. Each step is one batch: the next token of
//! every sequence that is decoding, and a chunk of those in prefill. Requests join between steps,
//! so one episode's tool call holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, Sender, TryRecvError};

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::adapter::Adapter;
use crate::cache::{Cache, Span, common_prefix};
use crate::decoder::Decoder;
use crate::low_rank::LowRank;
use crate::sampling::{CONTEXT_PER_STEP, Completion, Request, Sampling};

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
    adapter: Option<&'a Adapter>,
    /// [`Decoder::for_sampling`], from the first step on.
    prepared: Option<(Option<Decoder>, Vec<Vec<LowRank>>)>,
    sampling: Sampling,
    cache: Cache,
    /// By slot. They join before the next step, in that order whatever the order of their coming.
    arrived: BTreeMap<usize, Sequence>,
    active: BTreeMap<usize, Sequence>,
    /// The open slots that have no request.
    silent: BTreeSet<usize>,
}

impl<'a> Engine<'a> {
    pub(crate) fn new(
        decoder: &'a Decoder,
        adapter: Option<&'a Adapter>,
        sampling: Sampling,
    ) -> Result<Self> {
        Ok(Self {
            decoder,
            adapter,
            prepared: None,
            sampling,
            cache: Cache::new(decoder, sampling.slots, sampling.max_tokens)?,
            arrived: BTreeMap::new(),
            active: BTreeMap::new(),
            silent: (0..sampling.slots).collect(),
        })
    }

    /// Serves until the sender is gone, and then drops what is unfinished.
    pub(crate) fn serve(mut self, messages: Receiver<Message>) -> Result<()> {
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
        let (copy, lora) = self.prepared.get_or_insert_with(|| {
            let probe = &self.active[&spans[0].slot].ids;
            self.decoder.for_sampling(self.adapter, self.sampling.spare_bytes, probe)
        });
        let decoder = copy.as_ref().unwrap_or(self.decoder);
        let hidden = self.cache.extend(decoder, lora, &spans);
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
        let (_, normed) = decoder.final_states(hidden, &decoder.runtime.indices(rows));
        let writers = self.active.iter_mut().filter(|(slot, _)| writing.contains(slot));
        let mut writers: Vec<&mut Sequence> = writers.map(|(_, sequence)| sequence).collect();
        let uniform: Vec<f32> = writers.iter_mut().map(|writer| writer.random.random()).collect();
        for (writer, (id, logprob)) in
            writers.iter_mut().zip(decoder.draw(&normed, self.sampling.temperature, &uniform)?)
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
