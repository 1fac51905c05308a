//! The built-in samplers of all ranks as one. Only token ids travel: episodes and their
//! sandboxes stay with the leader, and a rank that is free takes the next one.

use std::collections::HashMap;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, bail};
use arc_model::{
    Adapter, Completion, Decoder, Engine, EngineSettings, EngineStats, Request, Sampler,
};
use parking_lot::Mutex;

use crate::ranks::commands::{Command, Followers, Response};

/// Who waits for each slot of each rank. `None` once any rank is lost.
type Waiting = Option<HashMap<(usize, usize), Sender<Completion>>>;

/// As a [`Sampler`]. Neighbouring slots are on one rank, so that a group shares its prompt.
pub struct Samplers<'a> {
    own: &'a Sampler,
    followers: &'a Followers,
    slots_each: usize,
    waiting: Mutex<Waiting>,
}

/// An [`Engine`] on each rank.
pub struct EngineGroup<'a> {
    own: Engine<'a>,
    followers: &'a Followers,
    warn: &'a dyn Fn(String),
}

impl<'a> EngineGroup<'a> {
    /// Each rank gets these settings. The followers must have loaded their models.
    pub fn new(
        decoder: &Decoder,
        followers: &'a Followers,
        settings: EngineSettings,
        warn: &'a dyn Fn(String),
    ) -> Result<Self> {
        followers.exchange(|| followers.send_to_all(&Command::StartEngine(settings)))?;
        Ok(Self { own: Engine::new(decoder, settings, warn), followers, warn })
    }

    /// Of all ranks together.
    pub fn slots(&self) -> usize {
        self.own.settings().slots * self.followers.ranks()
    }

    /// Those of rank 0.
    pub fn stats(&self) -> EngineStats {
        self.own.stats()
    }

    pub fn publish(&mut self, adapter: Option<&Adapter>) -> Result<()> {
        self.followers.exchange(|| {
            self.followers.broadcast_adapter(adapter)?;
            self.followers.send_to_all(&Command::Publish)
        })?;
        self.own.publish(adapter);
        Ok(())
    }

    pub fn sleep(&mut self) -> Result<()> {
        self.own.sleep();
        self.followers.exchange(|| self.followers.send_to_all(&Command::Sleep))
    }

    /// As [`Engine::serve`], with the slots divided among the ranks.
    pub fn serve<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Samplers) -> Result<T> + Send,
    ) -> Result<T> {
        let (followers, slots_each) = (self.followers, slots.div_ceil(self.followers.ranks()));
        let of_rank = |rank: usize| slots.saturating_sub(rank * slots_each).min(slots_each);
        let serving: Vec<usize> =
            (1..followers.ranks()).filter(|&rank| of_rank(rank) > 0).collect();
        let mut warnings = Vec::new();
        // The outer result is the exchange's, and the inner one the work's.
        let result = followers.exchange(|| {
            serving
                .iter()
                .try_for_each(|&rank| followers.send_to(rank, &Command::Serve(of_rank(rank))))?;
            self.own.serve(of_rank(0), |own| {
                let waiting = Mutex::new(Some(HashMap::new()));
                let samplers = &Samplers { own, followers, slots_each, waiting };
                std::thread::scope(|scope| {
                    let listen = |&rank: &usize| (rank, scope.spawn(move || samplers.listen(rank)));
                    let listeners: Vec<_> = serving.iter().map(listen).collect();
                    let rest = StopServing(followers, &serving);
                    let result = work(samplers);
                    drop(rest);
                    for (rank, listener) in listeners {
                        let theirs = listener
                            .join()
                            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                        warnings.extend(theirs.iter().map(|text| format!("rank {rank}: {text}")));
                    }
                    Ok(result)
                })
            })
        });
        warnings.into_iter().for_each(self.warn);
        result?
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

    /// Returns the rank's warnings once it has stopped serving.
    fn listen(&self, rank: usize) -> Result<Vec<String>> {
        loop {
            let report =
                self.followers.receive_from(rank).inspect_err(|_| *self.waiting.lock() = None)?;
            let completion = match report {
                Response::Completed(completion) => completion,
                Response::Served(warnings) => return Ok(warnings),
                _ => bail!("rank {rank} answered out of turn"),
            };
            let reply =
                self.waiting.lock().as_mut().and_then(|all| all.remove(&(rank, completion.slot)));
            if let Some(reply) = reply {
                let slot = rank * self.slots_each + completion.slot;
                let _ = reply.send(Completion { slot, ..completion });
            }
        }
    }
}
