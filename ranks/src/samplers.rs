//! The built-in samplers of all ranks as one. Only token ids travel: episodes and their
//! sandboxes stay with the leader, and a rank that is free takes the next one.

use std::collections::HashMap;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use arc_model::{Adapter, Completion, Request, Sampler, Sampling};
use parking_lot::Mutex;

use crate::commands::{Command, Followers, Response};
use crate::worker_group::WorkerGroup;

/// Who waits for each slot of each rank. `None` once any rank is lost.
type Waiting = Option<HashMap<(usize, usize), Sender<Completion>>>;

/// As a [`Sampler`]. Neighbouring slots are on one rank, so that a group shares its prompt.
pub struct Samplers<'a> {
    own: &'a Sampler,
    followers: &'a Followers,
    slots_each: usize,
    waiting: Mutex<Waiting>,
}

impl WorkerGroup<'_> {
    /// As [`arc_model::Decoder::serve`], with the slots of `sampling` divided among the ranks.
    pub fn serve<T: Send>(
        &self,
        adapter: Option<&Adapter>,
        sampling: Sampling,
        work: impl FnOnce(&Samplers) -> Result<T> + Send,
    ) -> Result<T> {
        let followers = self.followers;
        let slots_each = sampling.slots.div_ceil(followers.ranks());
        let of_rank = |rank: usize| Sampling {
            slots: sampling.slots.saturating_sub(rank * slots_each).min(slots_each),
            ..sampling
        };
        let serving: Vec<usize> =
            (1..followers.ranks()).filter(|&rank| of_rank(rank).slots > 0).collect();
        // The outer result is the exchange's, and the inner one the work's.
        followers.exchange(|| {
            followers.broadcast_adapter(adapter)?;
            serving
                .iter()
                .try_for_each(|&rank| followers.send_to(rank, &Command::Serve(of_rank(rank))))?;
            self.passes.decoder.serve(adapter, of_rank(0), |own| {
                let waiting = Mutex::new(Some(HashMap::new()));
                let samplers = &Samplers { own, followers, slots_each, waiting };
                std::thread::scope(|scope| {
                    let listen = |&rank: &usize| scope.spawn(move || samplers.listen(rank));
                    let listeners: Vec<_> = serving.iter().map(listen).collect();
                    let rest = StopServing(followers, &serving);
                    let result = work(samplers);
                    drop(rest);
                    for listener in listeners {
                        listener.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                    }
                    Ok(result)
                })
            })
        })?
    }
}

/// Ends the ranks' serving, also after a panic. Their listeners report a rank that is gone.
struct StopServing<'a>(&'a Followers, &'a [usize]);

impl Drop for StopServing<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|&rank| drop(self.0.send_to(rank, &Command::StopServing)));
    }
}

impl Samplers<'_> {
    pub fn submit(&self, request: Request, reply: Sender<Completion>) -> Result<()> {
        let (rank, slot) = (request.slot / self.slots_each, request.slot % self.slots_each);
        let mut waiting = self.waiting.lock();
        let by_slot = waiting.as_mut().context("a rank is lost")?;
        if rank == 0 {
            return self.own.submit(request, reply);
        }
        by_slot.insert((rank, slot), reply);
        drop(waiting);
        self.followers.send_to(rank, &Command::Complete(Request { slot, ..request }))
    }

    pub fn close(&self, slot: usize) {
        match slot / self.slots_each {
            0 => self.own.close(slot),
            rank => drop(self.followers.send_to(rank, &Command::Close(slot % self.slots_each))),
        }
    }

    fn listen(&self, rank: usize) -> Result<()> {
        loop {
            let report =
                self.followers.receive_from(rank).inspect_err(|_| *self.waiting.lock() = None)?;
            let Response::Completed(completion) = report else { return Ok(()) };
            let reply =
                self.waiting.lock().as_mut().and_then(|all| all.remove(&(rank, completion.slot)));
            if let Some(reply) = reply {
                let slot = rank * self.slots_each + completion.slot;
                let _ = reply.send(Completion { slot, ..completion });
            }
        }
    }
}
