//! Presents the built-in samplers of all ranks as one sampler.
//!
//! Only token ids travel between ranks. Episodes and their sandboxes stay with the leader.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, bail};
use arc_model::{
    Adapter, Completion, Decoder, Engine, EngineSettings, EngineStats, Request, Sampler,
};
use parking_lot::Mutex;

use crate::ranks::commands::{Command, LEADER, Response};
use crate::ranks::followers::Followers;

/// An [`Engine`] on each rank, controlled by the leader.
pub struct EngineGroup<'a> {
    leader_engine: Engine<'a>,
    followers: &'a Followers,
    warn: &'a dyn Fn(String),
    /// The followers' count of engines after they started this group's. If the count has grown
    /// since, another group has replaced this group's engines.
    engine_number: usize,
}

impl<'a> EngineGroup<'a> {
    /// Starts an engine with `settings` on each rank. The followers must have loaded their models.
    pub fn new(
        decoder: &Decoder,
        followers: &'a Followers,
        settings: EngineSettings,
        warn: &'a dyn Fn(String),
    ) -> Result<Self> {
        let leader_engine = Engine::new(decoder, settings, warn);
        let mut group = Self { leader_engine, followers, warn, engine_number: 0 };
        group.start_on_followers()?;
        Ok(group)
    }

    fn start_on_followers(&mut self) -> Result<()> {
        let followers = self.followers;
        self.engine_number = followers.engines_started.fetch_add(1, Ordering::Relaxed) + 1;
        followers.exchange(|| followers.send_to_all(&Command::StartEngine(self.settings())))
    }

    /// The settings of the leader's engine.
    pub fn settings(&self) -> EngineSettings {
        self.leader_engine.settings()
    }

    /// How many of `slots` slots each rank has. The last ranks may have fewer, or none at all.
    pub fn divide_slots(&self, slots: usize) -> Vec<usize> {
        let ranks = self.followers.ranks();
        let per_rank = slots.div_ceil(ranks);
        (0..ranks).map(|rank| slots.saturating_sub(rank * per_rank).min(per_rank)).collect()
    }

    /// The number of slots on all ranks together.
    pub fn slots(&self) -> usize {
        self.leader_engine.settings().slots * self.followers.ranks()
    }

    /// The statistics of the leader's engine alone.
    pub fn stats(&self) -> EngineStats {
        self.leader_engine.stats()
    }

    /// Calls [`Engine::publish`] on every rank.
    pub fn publish(&mut self, adapter: Option<&Adapter>) -> Result<()> {
        if self.followers.engines_started.load(Ordering::Relaxed) != self.engine_number {
            self.start_on_followers()?;
        }
        self.followers.exchange(|| {
            self.followers.broadcast_adapter(adapter)?;
            self.followers.send_to_all(&Command::Publish)
        })?;
        self.leader_engine.publish(adapter);
        Ok(())
    }

    /// Calls [`Engine::sleep`] on every rank.
    pub fn sleep(&mut self) -> Result<()> {
        self.leader_engine.sleep();
        self.followers.exchange(|| self.followers.send_to_all(&Command::Sleep))
    }

    /// Like [`Engine::serve`], with the slots divided among the ranks.
    pub fn serve<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Samplers) -> Result<T> + Send,
    ) -> Result<T> {
        let followers = self.followers;
        let slots_by_rank = self.divide_slots(slots);
        let slots_per_rank = slots_by_rank[LEADER];
        let serving_ranks: Vec<usize> =
            followers.follower_ranks().filter(|&rank| slots_by_rank[rank] > 0).collect();

        // An error from `work` leaves the ranks in step, so it must not fail the exchange. The
        // outer result is therefore the exchange's, and the inner result is the work's.
        let mut warnings = Vec::new();
        let result = followers.exchange(|| {
            for &rank in &serving_ranks {
                followers.send_to(rank, &Command::Serve { slots: slots_by_rank[rank] })?;
            }
            self.leader_engine.serve(slots_per_rank, |leader_sampler| {
                let waiting = Mutex::new(Some(HashMap::new()));
                let samplers = Samplers { leader_sampler, followers, slots_per_rank, waiting };
                samplers.run_with_listeners(&serving_ranks, &mut warnings, work)
            })
        });

        for warning in warnings {
            (self.warn)(warning);
        }
        result?
    }
}

/// Works like one [`Sampler`] that has the slots of all ranks, numbered rank by rank.
pub struct Samplers<'a> {
    leader_sampler: &'a Sampler,
    followers: &'a Followers,
    slots_per_rank: usize,
    /// Where to send the completion of each request that a follower is working on. `None` once any
    /// rank is lost, which drops the senders of all those requests.
    waiting: Mutex<Option<HashMap<RankSlot, Sender<Completion>>>>,
}

/// A slot, in the numbering of the rank that has it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RankSlot {
    rank: usize,
    slot: usize,
}

impl Samplers<'_> {
    /// Like [`Sampler::submit`], on the rank that has the request's slot.
    pub fn submit(&self, request: Request, reply: Sender<Completion>) -> Result<()> {
        let local = self.locate(request.slot);
        let mut guard = self.waiting.lock();
        let waiting = guard.as_mut().context("the connection to a rank is lost")?;
        if local.rank == LEADER {
            return self.leader_sampler.submit(request, reply);
        }

        waiting.insert(local, reply);
        drop(guard);
        let request = Request { slot: local.slot, ..request };
        self.followers.send_to(local.rank, &Command::Complete(request))
    }

    /// Like [`Sampler::close`], on the rank that has the slot.
    pub fn close(&self, slot: usize) {
        let RankSlot { rank, slot } = self.locate(slot);
        if rank == LEADER {
            self.leader_sampler.close(slot);
        } else {
            // If the rank is lost, its listener reports the error.
            let _ = self.followers.send_to(rank, &Command::Close { slot });
        }
    }

    fn locate(&self, global_slot: usize) -> RankSlot {
        RankSlot {
            rank: global_slot / self.slots_per_rank,
            slot: global_slot % self.slots_per_rank,
        }
    }

    /// Runs `work` while a thread listens to each of `serving_ranks`. Then stops those ranks, and
    /// adds their warnings to `warnings`. Fails only if a listener has failed.
    fn run_with_listeners<T>(
        &self,
        serving_ranks: &[usize],
        warnings: &mut Vec<String>,
        work: impl FnOnce(&Samplers) -> T,
    ) -> Result<T> {
        std::thread::scope(|scope| {
            let listeners: Vec<_> =
                serving_ranks.iter().map(|&rank| scope.spawn(move || self.listen(rank))).collect();

            let stop_serving = StopServingOnDrop { followers: self.followers, serving_ranks };
            let output = work(self);
            drop(stop_serving);

            for (rank, listener) in serving_ranks.iter().zip(listeners) {
                let rank_warnings =
                    listener.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                warnings.extend(rank_warnings.iter().map(|text| format!("rank {rank}: {text}")));
            }
            Ok(output)
        })
    }

    /// Delivers a follower's completions until the follower stops serving. Returns its warnings.
    fn listen(&self, rank: usize) -> Result<Vec<String>> {
        loop {
            match self.followers.receive_from(rank) {
                Ok(Response::Completed(completion)) => self.deliver(rank, completion),
                Ok(Response::Served { warnings }) => return Ok(warnings),
                Ok(_) => bail!("rank {rank} sent an unexpected response"),
                Err(error) => {
                    *self.waiting.lock() = None;
                    return Err(error);
                }
            }
        }
    }

    /// Hands a follower's completion to the caller that waits for it, under the global slot number.
    fn deliver(&self, rank: usize, completion: Completion) {
        let local = RankSlot { rank, slot: completion.slot };
        let reply = self.waiting.lock().as_mut().and_then(|waiting| waiting.remove(&local));
        if let Some(reply) = reply {
            let global_slot = rank * self.slots_per_rank + completion.slot;
            let _ = reply.send(Completion { slot: global_slot, ..completion });
        }
    }
}

/// Tells the ranks to stop serving, even after a panic.
struct StopServingOnDrop<'a> {
    followers: &'a Followers,
    serving_ranks: &'a [usize],
}

impl Drop for StopServingOnDrop<'_> {
    fn drop(&mut self) {
        for &rank in self.serving_ranks {
            // If the rank is lost, its listener reports the error.
            let _ = self.followers.send_to(rank, &Command::StopServing);
        }
    }
}
