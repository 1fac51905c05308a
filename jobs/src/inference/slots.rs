//! The built-in sampler as a [`Policy`]. Each episode holds a slot, which is its place in the KV cache.
//!
//! Episodes send their requests into a channel, which is relayed to the engines only while those run.
//! An episode can therefore wait out an update in the middle of a turn.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result};
use arc_model::{Completion, Request};
use arc_rollout::{
    Agent, CancellationToken, EpisodeStart, FatalError, Policy, Reply, Segment, Versions,
    episode_seed,
};
use arc_trainer::ranks::Samplers;
use parking_lot::Mutex;

use super::sampler::Wait;

pub(crate) struct Slots<'a> {
    cancellation: &'a CancellationToken,
    stop_ids: &'a [u32],
    free: Mutex<BTreeSet<usize>>,
    /// The slots are divided into blocks of this size. An episode takes a slot in the block that has the
    /// most free slots.
    block_size: usize,
    /// For each slot, the version of the adapter that its last request went to.
    versions: Vec<AtomicU64>,
    /// Each episode takes the slot of its position in its wave, and not a free slot of any number.
    lockstep: bool,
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
    pub(crate) fn new(
        count: usize,
        lockstep: bool,
        stop_ids: &'a [u32],
        cancellation: &'a CancellationToken,
    ) -> Self {
        let (sender, receiver) = channel();
        Self {
            cancellation,
            stop_ids,
            free: Mutex::new((0..count).collect()),
            block_size: count.max(1),
            versions: (0..count).map(|_| AtomicU64::default()).collect(),
            lockstep,
            sender,
            receiver: Mutex::new(receiver),
        }
    }

    /// Makes a block of each rank's slots, so that a few episodes do not all go to the first rank.
    pub(crate) fn spread_over(self, ranks: usize) -> Self {
        Self { block_size: self.block_size.div_ceil(ranks), ..self }
    }

    fn take_free(&self) -> Option<usize> {
        let mut free = self.free.lock();
        let free_in_block = |start: &usize| free.range(*start..*start + self.block_size).count();

        // `max_by_key` returns the last of equal blocks, so reversing makes the first block win a tie.
        let block_starts = (0..self.versions.len()).step_by(self.block_size);
        let emptiest_start = block_starts.rev().max_by_key(free_in_block)?;
        let slot = *free.range(emptiest_start..).next()?;
        free.take(&slot)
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
        let slot = if self.lockstep { Some(episode.index) } else { self.take_free() };
        Ok(Box::new(SlotAgent {
            slots: self,
            slot: slot.context("the sampler has no free slot")?,
            seed: episode.seed,
            versions: Versions::default(),
        }))
    }
}

/// Samples the turns of one episode, and frees the episode's slot when it is dropped.
struct SlotAgent<'a> {
    slots: &'a Slots<'a>,
    slot: usize,
    seed: u64,
    /// Which version of the adapter has sampled each of the episode's tokens.
    versions: Versions,
}

impl SlotAgent<'_> {
    /// Blocks until an engine has continued `context`.
    fn complete(&self, context: Vec<u32>, max_tokens: usize) -> Result<Completion> {
        let request = Request { slot: self.slot, seed: self.seed, ids: context, max_tokens };
        let (sender, receiver) = channel();
        let _ = self.slots.sender.send(Message::Request(request, sender));

        let completion = self.slots.cancellation.receive(&receiver)?;
        Ok(completion.ok_or_else(|| FatalError("the sampler has stopped".to_owned()))?)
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
    }

    fn versions(&self) -> Versions {
        self.versions.clone()
    }
}

impl Drop for SlotAgent<'_> {
    fn drop(&mut self) {
        let _ = self.slots.sender.send(Message::Close(self.slot));
        self.slots.free.lock().insert(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use super::{CancellationToken, Slots};

    #[test]
    fn spread_slots_keep_the_ranks_equally_busy() {
        let cancellation = CancellationToken::default();
        let taken = |ranks| {
            let slots = Slots::new(6, false, &[], &cancellation).spread_over(ranks);
            Vec::from_iter(std::iter::from_fn(|| slots.take_free()))
        };
        assert_eq!(taken(1), [0, 1, 2, 3, 4, 5]);
        assert_eq!(taken(3), [0, 2, 4, 1, 3, 5]);
    }
}
