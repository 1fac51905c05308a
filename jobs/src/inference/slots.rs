//! The built-in sampler as a [`Policy`]. Each episode holds a slot, which is its place in the KV cache.
//!
//! Episodes send their requests into a channel, which is relayed to the engines only while those run.
//! An episode can therefore wait out an update in the middle of a turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::Result;
use arc_model::{Completion, Request};
use arc_rollout::{
    Admission, Agent, CancellationToken, EpisodeStart, FatalError, Policy, Reply, Seat, Segment,
    Versions, episode_seed,
};
use arc_trainer::ranks::Samplers;
use parking_lot::Mutex;

use super::sampler::Wait;

pub(crate) struct Slots<'a> {
    cancellation: &'a CancellationToken,
    stop_ids: &'a [u32],
    /// `None` in lockstep, where each episode takes the slot of its position in its wave.
    admission: Option<Arc<Admission>>,
    /// The slots are numbered rank by rank, and every rank but the last ones has this many.
    slots_per_rank: usize,
    /// For each slot, the version of the adapter that its last request went to.
    versions: Vec<AtomicU64>,
    sender: Sender<Message>,
    receiver: Mutex<Receiver<Message>>,
}

enum Message {
    /// A request for tokens, and where to send them.
    Request(Request, Sender<Completion>),
    /// The episode in this slot has ended.
    Close(usize),
    /// Ends the relay. Later messages wait in the channel for the next relay.
    Pause,
}

impl<'a> Slots<'a> {
    /// `slots_by_rank` has the number of slots on each rank, as [`Samplers`] divides them.
    pub(crate) fn new(
        slots_by_rank: &[usize],
        admission: Option<Arc<Admission>>,
        stop_ids: &'a [u32],
        cancellation: &'a CancellationToken,
    ) -> Self {
        let (sender, receiver) = channel();
        let count: usize = slots_by_rank.iter().sum();
        Self {
            cancellation,
            stop_ids,
            admission,
            slots_per_rank: slots_by_rank[0],
            versions: (0..count).map(|_| AtomicU64::default()).collect(),
            sender,
            receiver: Mutex::new(receiver),
        }
    }

    /// Passes the episodes' requests on to `samplers` until `wait` returns. `version` is the version of
    /// the adapter that the samplers have.
    pub(crate) fn relay(&self, samplers: &Samplers, version: u64, wait: Wait) -> Result<()> {
        std::thread::scope(|scope| {
            let relay_thread = scope.spawn(|| self.relay_until_paused(samplers, version));
            let pause = PauseOnDrop(&self.sender);
            let waited = wait();
            drop(pause);

            let relayed =
                relay_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            relayed.and(waited)
        })
    }

    /// Goes on after a request that could not be submitted, and returns the first such error at the end.
    fn relay_until_paused(&self, samplers: &Samplers, version: u64) -> Result<()> {
        let mut result = Ok(());
        for message in self.receiver.lock().iter() {
            match message {
                Message::Request(request, reply) => {
                    self.versions[request.slot].store(version, Ordering::Release);
                    let submitted = samplers.submit(request, reply);
                    result = result.and(submitted);
                }
                Message::Close(slot) => samplers.close(slot),
                Message::Pause => break,
            }
        }
        result
    }
}

/// Ends the relay, also after a panic.
struct PauseOnDrop<'a>(&'a Sender<Message>);

impl Drop for PauseOnDrop<'_> {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Pause);
    }
}

impl Policy for Slots<'_> {
    fn concurrency(&self) -> usize {
        self.versions.len()
    }

    fn start(&self, episode: EpisodeStart) -> Result<Box<dyn Agent + '_>> {
        let admit = |admission: &Arc<Admission>| admission.admit(episode.group, self.cancellation);
        let seat = self.admission.as_ref().map(admit).transpose()?;
        let slot = match &seat {
            Some(seat) => seat.sampler * self.slots_per_rank + seat.slot,
            None => episode.index,
        };
        Ok(Box::new(SlotAgent {
            slots: self,
            slot,
            seat,
            seed: episode.seed,
            versions: Versions::default(),
        }))
    }
}

/// Samples the turns of one episode, and frees the episode's slot when it is dropped.
struct SlotAgent<'a> {
    slots: &'a Slots<'a>,
    slot: usize,
    /// `None` in lockstep.
    seat: Option<Seat>,
    seed: u64,
    /// Which version of the adapter has sampled each of the episode's tokens.
    versions: Versions,
}

impl SlotAgent<'_> {
    /// Blocks until an engine has continued `context`.
    fn complete(&self, context: Vec<u32>, max_tokens: usize) -> Result<Completion> {
        let seat = self.seat.as_ref();
        if let Some(seat) = seat {
            seat.begin_turn(context.len());
        }
        // An engine forgets its episodes at each update, and would not know which are the oldest.
        let priority = seat.map_or(0, |seat| seat.order);
        let request =
            Request { slot: self.slot, seed: self.seed, ids: context, max_tokens, priority };
        let (sender, receiver) = channel();
        let _ = self.slots.sender.send(Message::Request(request, sender));

        let completion = self.slots.cancellation.receive(&receiver)?;
        let completion =
            completion.ok_or_else(|| FatalError("the sampler has stopped".to_owned()))?;
        if let Some(seat) = seat {
            seat.end_turn(completion.ids.len());
        }
        Ok(completion)
    }
}

impl Agent for SlotAgent<'_> {
    /// A turn that an update interrupts keeps its tokens, and is continued by another request.
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let mut ids = Vec::new();
        let mut logprobs = Vec::new();
        loop {
            let context = [segment.tokens.ids(), &ids].concat();
            let part = self.complete(context, max_tokens - ids.len())?;

            let version = self.slots.versions[self.slot].load(Ordering::Acquire);
            self.versions.push(version, part.ids.len());
            ids.extend(part.ids);
            logprobs.extend(part.logprobs);

            let has_stopped = ids.last().is_some_and(|id| self.slots.stop_ids.contains(id));
            if has_stopped || ids.len() == max_tokens {
                return Ok(Reply::Sampled { ids, logprobs });
            }
        }
    }

    fn next_segment(&mut self) {
        self.seed = episode_seed("segment", &[self.seed]);
        if let Some(seat) = &self.seat {
            seat.end_context();
        }
    }

    fn versions(&self) -> Versions {
        self.versions.clone()
    }
}

impl Drop for SlotAgent<'_> {
    fn drop(&mut self) {
        // The seat is freed after this, so the slot is closed before another episode can use it.
        let _ = self.slots.sender.send(Message::Close(self.slot));
    }
}
