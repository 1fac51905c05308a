//! The sampler's loop, on the model's thread. Requests join between steps, so one episode's tool
//! call holds up no other episode.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};

use anyhow::Result;
use arc_ops::catch_failure;

use super::generator::{EngineState, Generator};
use super::handle::{Completion, Message, Sampler};
use super::settings::{EngineSettings, Sampling};
use super::stats::EngineStats;
use crate::adapter::Adapter;
use crate::decoder::Decoder;
use crate::memory::Footprint;

/// A sampler that lasts a whole job. It shares the decoder's weights, and its KV cache lasts from
/// one [`Engine::serve`] to the next, until the adapter changes.
pub struct Engine<'a> {
    generator: Box<dyn Generator>,
    state: EngineState<'a>,
}

impl Sampling {
    /// The settings with which an [`Engine`] samples from `decoder` in this way.
    pub fn for_engine(self, decoder: &Decoder) -> EngineSettings {
        let footprint = Footprint { config: &decoder.config, runtime: decoder.runtime };
        EngineSettings {
            temperature: self.temperature,
            copy_weights: footprint.has_room_for_copy(self.spare_bytes),
            lockstep: self.lockstep,
            ..EngineSettings::new(self.slots, self.max_tokens, self.stop_id)
        }
    }
}

impl Decoder {
    /// [`Engine::serve`] with an engine that lasts only for this call.
    pub fn serve<T: Send>(
        &self,
        adapter: Option<&Adapter>,
        sampling: Sampling,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        let mut engine = Engine::new(self, sampling.for_engine(self), &drop);
        engine.publish(adapter);
        engine.serve(sampling.slots, work)
    }
}

impl<'a> Engine<'a> {
    /// The new engine allocates nothing yet. `warn` is told of each fallback, such as a smaller
    /// cache.
    pub fn new(decoder: &Decoder, settings: EngineSettings, warn: &'a dyn Fn(String)) -> Self {
        let state = EngineState { settings, stats: EngineStats::default(), warn };
        Self { generator: decoder.backbone.generator(&decoder.head), state }
    }

    /// The settings in effect, after any fallback.
    pub fn settings(&self) -> EngineSettings {
        self.state.settings
    }

    pub fn stats(&self) -> EngineStats {
        self.state.stats
    }

    /// Sets the policy to sample from: the adapter's current values, or the base model for `None`.
    /// This empties the KV cache and resets the statistics.
    pub fn publish(&mut self, adapter: Option<&Adapter>) {
        self.generator.publish(adapter, &self.state);
        self.state.stats = EngineStats::default();
    }

    /// Frees all of the engine's memory for training to use, until the next [`Engine::publish`].
    pub fn sleep(&mut self) {
        self.generator.sleep();
    }

    /// Runs `work` on another thread, with a [`Sampler`] of up to `slots` slots. The calling thread
    /// samples for `work` until `work` returns.
    pub fn serve<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        self.serve_or_report(slots, work, |_| {})
    }

    /// As [`Engine::serve`], for `work` that would not notice a failure of the sampler by itself.
    /// `report` is told of the failure before the engine waits for `work` to return.
    pub fn serve_or_report<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
        report: impl FnOnce(&anyhow::Error),
    ) -> Result<T> {
        let (sender, receiver) = channel();
        let slots = slots.min(self.state.settings.slots);
        let sampler =
            Sampler { slots, max_tokens: self.state.settings.max_tokens, messages: sender };
        catch_failure(|| self.generator.start(&mut self.state))?;

        std::thread::scope(|scope| {
            let worker = scope.spawn(move || work(&sampler));
            let served = catch_failure(|| self.run(slots, receiver)).inspect_err(report);
            self.generator.stop(served.is_err());

            let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            served.and(result)
        })
    }

    /// Takes messages and runs steps in turn, until the [`Sampler`] is dropped.
    fn run(&mut self, slots: usize, messages: Receiver<Message>) -> Result<()> {
        let mut inbox =
            Inbox { messages, arrived: BTreeMap::new(), awaited_slots: (0..slots).collect() };
        let mut replies: HashMap<usize, Sender<Completion>> = HashMap::new();

        loop {
            let is_connected =
                inbox.receive(self.generator.is_idle(), self.state.settings.lockstep);
            for message in inbox.take_arrived() {
                match message {
                    Message::Close(slot) => self.generator.close(slot),
                    Message::Request(request, reply) => {
                        replies.insert(request.slot, reply);
                        self.generator.submit(request);
                    }
                }
            }

            let completions = if is_connected { self.step()? } else { self.generator.interrupt() };
            for completion in completions {
                inbox.awaited_slots.insert(completion.slot);
                if let Some(reply) = replies.remove(&completion.slot) {
                    let _ = reply.send(completion);
                }
            }

            if !is_connected {
                return Ok(());
            }
        }
    }

    fn step(&mut self) -> Result<Vec<Completion>> {
        if self.generator.is_idle() {
            return Ok(Vec::new());
        }
        self.generator.step(&mut self.state)
    }
}

/// Collects the messages that arrive between two steps.
struct Inbox {
    messages: Receiver<Message>,
    /// Sorted by slot, so that the order in which threads sent their messages changes nothing.
    arrived: BTreeMap<usize, Vec<Message>>,
    /// The open slots that have no request. In lockstep, the next step waits for all of them.
    awaited_slots: BTreeSet<usize>,
}

impl Inbox {
    /// Receives every message that has been sent. It blocks while the engine has nothing to do, or
    /// while lockstep awaits a slot. Returns false if the [`Sampler`] has been dropped.
    fn receive(&mut self, is_generator_idle: bool, lockstep: bool) -> bool {
        loop {
            let has_nothing_to_do = is_generator_idle && self.arrived.is_empty();
            let awaits_slot = lockstep && !self.awaited_slots.is_empty();
            let received = if has_nothing_to_do || awaits_slot {
                self.messages.recv().map_err(TryRecvError::from)
            } else {
                self.messages.try_recv()
            };

            match received {
                Ok(message) => {
                    self.awaited_slots.remove(&message.slot());
                    self.arrived.entry(message.slot()).or_default().push(message);
                }
                Err(TryRecvError::Empty) => return true,
                Err(TryRecvError::Disconnected) => return false,
            }
        }
    }

    fn take_arrived(&mut self) -> impl Iterator<Item = Message> + use<> {
        std::mem::take(&mut self.arrived).into_values().flatten()
    }
}
