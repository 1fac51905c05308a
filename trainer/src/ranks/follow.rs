//! The main loop of a follower, which is every rank but rank 0.

use std::cell::RefCell;
use std::sync::mpsc::channel;

use anyhow::{Context, Result, bail};
use arc_data::files::text_with_hint;
use arc_model::{Adapter, Decoder, Engine, Sampler, catch_failure};

use crate::ranks::collective::Collective;
use crate::ranks::commands::{Command, FollowerMessage, LEADER, Response};
use crate::{Passes, TrainerSettings};

const NO_ENGINE: &str = "the leader has not started a sampler";

/// The models that one rank holds.
pub struct RankModels {
    /// The model whose adapter is trained.
    pub student: Decoder,
    /// A second model that only scores tokens. It is never sharded.
    pub teacher: Option<Decoder>,
}

/// Carries out the leader's commands until the leader ends, and reports any failure to the leader.
///
/// `load` is called if the leader needs a model. Its argument says whether the weights are sharded
/// across the ranks. `signal` returns the number of the signal that this process has received, or
/// 0. The number goes to the leader with each response, and the leader decides what to do.
pub fn follow_leader(
    collective: &dyn Collective,
    settings: TrainerSettings,
    load: impl FnOnce(bool) -> Result<RankModels>,
    signal: impl Fn() -> usize + Sync,
) -> Result<()> {
    catch_failure(|| run_commands(collective, settings, load, signal))
        .inspect_err(|error| collective.report_failure(&text_with_hint(error)))
}

fn run_commands(
    collective: &dyn Collective,
    settings: TrainerSettings,
    load: impl FnOnce(bool) -> Result<RankModels>,
    signal: impl Fn() -> usize + Sync,
) -> Result<()> {
    let respond =
        |response| collective.send_to(LEADER, &FollowerMessage { response, signal: signal() });

    // A leader that needs no model sends `Shutdown` as its first command.
    let Command::Load { sharded } = collective.receive_from(LEADER)? else { return Ok(()) };
    let RankModels { student: decoder, teacher } = load(sharded)?;
    respond(Response::Ready)?;

    let passes = Passes { decoder: &decoder, settings };
    let before_pass = &|| Ok(());
    let warnings = RefCell::new(Vec::new());
    let warn = |warning| warnings.borrow_mut().push(warning);
    let mut adapter = None;
    let mut gradient = None;
    let mut engine = None;
    loop {
        match collective.receive_from(LEADER)? {
            Command::SetAdapter(lora) => {
                adapter =
                    lora.map(|lora| Adapter::zeros(decoder.config(), decoder.runtime(), lora));
                if let Some(adapter) = &adapter {
                    collective.broadcast_tensor(adapter.values())?;
                }
            }
            Command::Accumulate { samples, loss } => {
                let adapter = adapter.as_ref().context("there is no adapter to train")?;
                let gradient = gradient.insert(adapter.values().zeros_like());
                let measured =
                    passes.forward_backward(adapter, &samples, &loss, gradient, before_pass)?;
                respond(Response::Measured(measured))?;
            }
            Command::Reduce => {
                let gradient = gradient.take().context("there is no gradient to reduce")?;
                collective.reduce_tensor(&gradient)?;
            }
            Command::Score(samples) => {
                let logprobs = passes.logprobs(adapter.as_ref(), &samples, before_pass)?;
                respond(Response::Logprobs(logprobs))?;
            }
            Command::ScoreWithTeacher(samples) => {
                let decoder = teacher.as_ref().context("this rank has loaded no teacher")?;
                let logprobs =
                    Passes { decoder, settings }.logprobs(None, &samples, before_pass)?;
                respond(Response::Logprobs(logprobs))?;
            }
            Command::StartEngine(settings) => engine = Some(Engine::new(&decoder, settings, &warn)),
            Command::Publish => engine.as_mut().context(NO_ENGINE)?.publish(adapter.as_ref()),
            Command::Sleep => engine.as_mut().context(NO_ENGINE)?.sleep(),
            Command::Serve { slots } => {
                serve(collective, &respond, engine.as_mut().context(NO_ENGINE)?, slots)?;
                respond(Response::Served { warnings: warnings.take() })?;
            }
            Command::Shutdown => return Ok(()),
            _ => bail!("the leader sent an unexpected command"),
        }
    }
}

/// Samples for the leader until the leader says to stop. The engine runs on this thread. A second
/// thread passes the leader's requests to the engine, and a third sends the completions back.
fn serve(
    collective: &dyn Collective,
    respond: &(impl Fn(Response) -> Result<()> + Sync),
    engine: &mut Engine,
    slots: usize,
) -> Result<()> {
    let (completion_sender, completions) = channel();
    let send_completions = move || -> Result<()> {
        for completion in completions {
            respond(Response::Completed(completion))?;
        }
        Ok(())
    };
    // This closure owns the sender, so the channel closes once the last request is finished.
    let forward_requests = move |sampler: &Sampler| {
        loop {
            match collective.receive_from(LEADER)? {
                Command::Complete(request) => sampler.submit(request, completion_sender.clone())?,
                Command::Close { slot } => sampler.close(slot),
                // The leader's only other command at this point is `StopServing`.
                _ => return Ok(()),
            }
        }
    };

    std::thread::scope(|scope| {
        let responder = scope.spawn(send_completions);
        engine.serve_or_report(slots, forward_requests, |error| {
            collective.report_failure(&text_with_hint(error));
        })?;
        responder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
