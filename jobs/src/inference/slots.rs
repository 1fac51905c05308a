//! The built-in sampler as a policy. Episodes send their requests to a queue, which is relayed to
//! the engines while those serve. So an episode can wait out an update in the middle of a turn.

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

use crate::inference::Wait;

pub(crate) struct Slots<'a> {
    cancellation: &'a CancellationToken,
    stop_ids: &'a [u32],
    free: Mutex<BTreeSet<usize>>,
    /// An episode takes a slot in the run of so many that has the most free ones.
    run_length: usize,
    /// By slot: the version that its last request went to.
    versions: Vec<AtomicU64>,
    /// Each episode has the slot of its index, and not the first free one.
    lockstep: bool,
    sender: Sender<Message>,
    receiver: Mutex<Receiver<Message>>,
}

enum Message {
    Request(Request, Sender<Completion>),
    Close(usize),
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
        let (free, receiver) = (Mutex::new((0..count).collect()), Mutex::new(receiver));
        let versions = (0..count).map(|_| AtomicU64::default()).collect();
        let run_length = count.max(1);
        Self { cancellation, stop_ids, free, run_length, versions, lockstep, sender, receiver }
    }

    /// The same, where few episodes do not all go to the first of so many ranks.
    pub(crate) fn spread_over(self, ranks: usize) -> Self {
        Self { run_length: self.run_length.div_ceil(ranks), ..self }
    }

    fn take_free(&self) -> Option<usize> {
        let mut free = self.free.lock();
        let runs = (0..self.versions.len()).step_by(self.run_length);
        let emptiest =
            runs.rev().max_by_key(|&start| free.range(start..start + self.run_length).count())?;
        let slot = *free.range(emptiest..).next()?;
        free.take(&slot)
    }

    /// Passes requests on until `wait` returns.
    pub(crate) fn relay(&self, samplers: &Samplers, version: u64, wait: Wait) -> Result<()> {
        let pass_on = || {
            let mut first_failure = Ok(());
            for message in self.receiver.lock().iter() {
                match message {
                    Message::Request(request, reply) => {
                        self.versions[request.slot].store(version, Ordering::Release);
                        first_failure = first_failure.and(samplers.submit(request, reply));
                    }
                    Message::Close(slot) => samplers.close(slot),
                    Message::Pause => break,
                }
            }
            first_failure
        };
        std::thread::scope(|scope| {
            let (relay, pause) = (scope.spawn(pass_on), PauseOnDrop(&self.sender));
            let waited = wait();
            drop(pause);
            relay.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(waited)
        })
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
        let (slot, versions) = (slot.context("the sampler has no free slot")?, Versions::default());
        Ok(Box::new(Sampled { slots: self, slot, seed: episode.seed, versions }))
    }
}

struct Sampled<'a> {
    slots: &'a Slots<'a>,
    slot: usize,
    seed: u64,
    versions: Versions,
}

impl Agent for Sampled<'_> {
    /// A turn that an update interrupts keeps its tokens, and is continued.
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let Self { slots, slot, seed, .. } = *self;
        let (mut ids, mut logprobs) = (Vec::new(), Vec::new());
        loop {
            let (context, (reply, replied)) = ([segment.tokens.ids(), &ids].concat(), channel());
            let request = Request { slot, seed, ids: context, max_tokens: max_tokens - ids.len() };
            let _ = slots.sender.send(Message::Request(request, reply));
            let part = slots.cancellation.receive(&replied)?;
            let part = part.ok_or_else(|| FatalError("the sampler has stopped".to_owned()))?;
            self.versions.push(slots.versions[slot].load(Ordering::Acquire), part.ids.len());
            ids.extend(part.ids);
            logprobs.extend(part.logprobs);
            if ids.len() == max_tokens || ids.last().is_some_and(|id| slots.stop_ids.contains(id)) {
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

impl Drop for Sampled<'_> {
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
