//! The main loop of every rank but rank 0.

use arc_data::files::text_with_hint;
use std::cell::RefCell;
use std::sync::mpsc::channel;

use anyhow::{Context, Result, bail};
use arc_model::{Adapter, Decoder, Engine, Sampler, catch_failure};

use crate::ranks::collective::Collective;
use crate::ranks::commands::{Command, Response, Tagged};
use crate::{Passes, TrainerSettings};

const NO_ENGINE: &str = "the leader has started no sampler";

/// Carries out the leader's commands until it ends. `load` is called if the leader needs a model,
/// with whether the ranks share its weights. `signal` is the signal that this process has had, or
/// 0: the leader is told, and decides.
pub fn follow_leader(
    collective: &dyn Collective,
    settings: TrainerSettings,
    load: impl FnOnce(bool) -> Result<Decoder>,
    signal: impl Fn() -> usize + Sync,
) -> Result<()> {
    catch_failure(|| obey(collective, settings, load, signal))
        .inspect_err(|error| collective.report_failure(&text_with_hint(error)))
}

fn obey(
    collective: &dyn Collective,
    settings: TrainerSettings,
    load: impl FnOnce(bool) -> Result<Decoder>,
    signal: impl Fn() -> usize + Sync,
) -> Result<()> {
    let respond = |response: Response| collective.send_to(0, &(response, signal()) as &Tagged);
    let Command::Load(sharded) = collective.receive_from(0)? else { return Ok(()) };
    let decoder = load(sharded)?;
    respond(Response::Ready)?;

    let passes = Passes { decoder: &decoder, settings };
    let warnings = RefCell::new(Vec::new());
    let warn = |warning| warnings.borrow_mut().push(warning);
    let (mut adapter, mut gradient, mut engine) = (None, None, None);
    loop {
        match collective.receive_from(0)? {
            Command::SetAdapter(lora) => {
                adapter =
                    lora.map(|lora| Adapter::zeros(decoder.config(), decoder.runtime(), lora));
                adapter.iter().try_for_each(|adapter| collective.share(adapter.values()))?;
            }
            Command::Accumulate { samples, loss } => {
                let adapter = adapter.as_ref().context("there is no adapter to train")?;
                let gradient = gradient.insert(adapter.values().zeros_like());
                let measured =
                    passes.forward_backward(adapter, &samples, &loss, gradient, &|| Ok(()))?;
                respond(Response::Measured(measured))?;
            }
            Command::Reduce => collective.sum(&gradient.take().context("there is no gradient")?)?,
            Command::Score(samples) => {
                respond(Response::Logprobs(passes.logprobs(
                    adapter.as_ref(),
                    &samples,
                    &|| Ok(()),
                )?))?;
            }
            Command::StartEngine(settings) => engine = Some(Engine::new(&decoder, settings, &warn)),
            Command::Publish => engine.as_mut().context(NO_ENGINE)?.publish(adapter.as_ref()),
            Command::Sleep => engine.as_mut().context(NO_ENGINE)?.sleep(),
            Command::Serve(slots) => {
                serve(collective, &respond, engine.as_mut().context(NO_ENGINE)?, slots)?;
                respond(Response::Served(warnings.take()))?;
            }
            Command::Shutdown => return Ok(()),
            _ => bail!("the leader gave a command out of turn"),
        }
    }
}

/// One thread passes requests on, and another sends completions as they come.
fn serve(
    collective: &dyn Collective,
    respond: &(impl Fn(Response) -> Result<()> + Sync),
    engine: &mut Engine,
    slots: usize,
) -> Result<()> {
    let (reply, completions) = channel();
    std::thread::scope(|scope| {
        let responder =
            scope.spawn(|| completions.into_iter().map(Response::Completed).try_for_each(respond));
        let pass_on = move |sampler: &Sampler| {
            loop {
                match collective.receive_from(0)? {
                    Command::Complete(request) => sampler.submit(request, reply.clone())?,
                    Command::Close(slot) => sampler.close(slot),
                    _ => return Ok(()),
                }
            }
        };
        engine.serve_or_report(slots, pass_on, |error| {
            collective.report_failure(&text_with_hint(error));
        })?;
        responder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
