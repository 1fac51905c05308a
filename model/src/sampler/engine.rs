//! The sampler's loop, on the model's thread. Requests join between steps, so one episode's tool
//! call holds up no other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use anyhow::Result;
use arc_ops::catch_failure;

use super::generator::{EngineState, Generator};
use super::handle::{Completion, Message, Sampler};
use super::settings::{EngineSettings, Sampling};
use super::stats::EngineStats;
use crate::adapter::Adapter;
use crate::decoder::Decoder;
use crate::memory::Footprint;

/// A sampler that lasts a job. Its cache serves each [`Engine::serve`] until the adapter changes.
pub struct Engine<'a> {
    /// It shares its tensors with the trainer's.
    generator: Box<dyn Generator>,
    state: EngineState<'a>,
}

impl Sampling {
    /// The settings that sample from that model in the same way.
    pub fn for_engine(self, decoder: &Decoder) -> EngineSettings {
        let Self { slots, max_tokens, temperature, stop_id, spare_bytes, lockstep } = self;
        let size = Footprint { config: &decoder.config, runtime: decoder.runtime };
        let (copy_weights, usual) =
            (size.has_room_for_copy(spare_bytes), EngineSettings::new(slots, max_tokens, stop_id));
        EngineSettings { temperature, copy_weights, lockstep, ..usual }
    }
}

impl Decoder {
    /// [`Engine::serve`] with an engine that lasts only this call.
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
    /// It allocates nothing yet. `warn` is told of each fallback.
    pub fn new(decoder: &Decoder, settings: EngineSettings, warn: &'a dyn Fn(String)) -> Self {
        let state = EngineState { settings, stats: EngineStats::default(), warn };
        Self { generator: decoder.backbone.generator(&decoder.head), state }
    }

    pub fn settings(&self) -> EngineSettings {
        self.state.settings
    }

    pub fn stats(&self) -> EngineStats {
        self.state.stats
    }

    /// Samples from now on with the adapter as it is now, or with the base. No page is kept.
    pub fn publish(&mut self, adapter: Option<&Adapter>) {
        self.generator.publish(adapter, &self.state);
        self.state.stats = EngineStats::default();
    }

    /// Gives back all its memory, for training to use, until the next [`Engine::publish`].
    pub fn sleep(&mut self) {
        self.generator.sleep();
    }

    /// Runs `work` on another thread with so many slots, and samples for it on this one until it
    /// returns.
    pub fn serve<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
    ) -> Result<T> {
        self.serve_or_report(slots, work, |_| {})
    }

    /// The same for `work` that would not notice a failure of the sampler. `report` is told of one
    /// before `work` is waited for.
    pub fn serve_or_report<T: Send>(
        &mut self,
        slots: usize,
        work: impl FnOnce(&Sampler) -> Result<T> + Send,
        report: impl FnOnce(&anyhow::Error),
    ) -> Result<T> {
        let (messages, received) = channel();
        let (slots, max_tokens) =
            (slots.min(self.state.settings.slots), self.state.settings.max_tokens);
        let sampler = Sampler { slots, max_tokens, messages };
        catch_failure(|| self.generator.start(&mut self.state))?;
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || work(&sampler));
            let served = catch_failure(|| self.run(slots, received)).inspect_err(report);
            self.generator.stop(served.is_err());
            let result = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            served.and(result)
        })
    }

    /// Serves until the sender is gone.
    fn run(&mut self, slots: usize, messages: Receiver<Message>) -> Result<()> {
        // By slot, so that the order of their coming changes nothing.
        let mut arrived = BTreeMap::<usize, Vec<Message>>::new();
        let mut replies = HashMap::new();
        // The open slots that have no request.
        let mut silent: BTreeSet<usize> = (0..slots).collect();
        loop {
            let is_idle = arrived.is_empty() && self.generator.is_idle();
            let message = match is_idle || (self.state.settings.lockstep && !silent.is_empty()) {
                true => messages.recv().map_err(TryRecvError::from),
                false => messages.try_recv(),
            };
            match message {
                Ok(message) => {
                    silent.remove(&message.slot());
                    arrived.entry(message.slot()).or_default().push(message);
                }
                Err(cause) => {
                    for message in std::mem::take(&mut arrived).into_values().flatten() {
                        match message {
                            Message::Close(slot) => self.generator.close(slot),
                            Message::Request(request, reply) => {
                                replies.insert(request.slot, reply);
                                self.generator.submit(request);
                            }
                        }
                    }
                    let is_over = cause == TryRecvError::Disconnected;
                    for completion in
                        if is_over { self.generator.interrupt() } else { self.step()? }
                    {
                        silent.insert(completion.slot);
                        replies.remove(&completion.slot).map(|reply| reply.send(completion));
                    }
                    if is_over {
                        return Ok(());
                    }
                }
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
