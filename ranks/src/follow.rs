//! The life of every rank but the leader.

use std::sync::mpsc::channel;

use anyhow::{Context, Result, bail};
use arc_model::{Adapter, Decoder, Sampler};
use arc_trainer::{Passes, TrainerSettings};

use crate::collective::Collective;
use crate::orders::{Order, Report, Signed};

/// Carries out the leader's orders until it ends. `load` is called if the leader needs a model.
/// `signal` is the signal that this process has had, or 0: the leader is told, and decides.
pub fn follow(
    collective: &dyn Collective,
    settings: TrainerSettings,
    load: impl FnOnce() -> Result<Decoder>,
    signal: impl Fn() -> usize + Sync,
) -> Result<()> {
    let report = |report: Report| collective.tell(0, &(report, signal()) as &Signed);
    let Order::Load = collective.hear(0)? else { return Ok(()) };
    let decoder = load()?;
    report(Report::Ready)?;

    let passes = Passes { decoder: &decoder, settings };
    let (mut adapter, mut gradient) = (None, None);
    loop {
        match collective.hear(0)? {
            Order::Adopt(lora) => {
                adapter =
                    lora.map(|lora| Adapter::zeros(decoder.config(), decoder.runtime(), lora));
                adapter.iter().try_for_each(|adapter| collective.share(adapter.values()))?;
            }
            Order::Accumulate { samples, objective, divisor } => {
                let adapter = adapter.as_ref().context("there is no adapter to train")?;
                let gradient = gradient.insert(adapter.values().zeros_like());
                report(Report::Totals(
                    passes.accumulate(adapter, &samples, &objective, divisor, gradient),
                ))?;
            }
            Order::Reduce => collective.sum(&gradient.take().context("there is no gradient")?)?,
            Order::Score(samples) => {
                report(Report::Logprobs(passes.logprobs(adapter.as_ref(), &samples)?))?;
            }
            Order::Serve(sampling) => {
                serve(collective, &report, |work| decoder.serve(adapter.as_ref(), sampling, work))?;
                report(Report::Ready)?;
            }
            Order::End => return Ok(()),
            _ => bail!("the leader gave an order out of turn"),
        }
    }
}

type Work<'a> = Box<dyn FnOnce(&Sampler) -> Result<()> + Send + 'a>;

/// One thread passes requests on, and another reports completions as they come.
fn serve(
    collective: &dyn Collective,
    report: &(impl Fn(Report) -> Result<()> + Sync),
    with_sampler: impl FnOnce(Work) -> Result<()>,
) -> Result<()> {
    let (reply, completions) = channel();
    std::thread::scope(|scope| {
        let reporter =
            scope.spawn(|| completions.into_iter().map(Report::Completed).try_for_each(report));
        with_sampler(Box::new(move |sampler| {
            loop {
                match collective.hear(0)? {
                    Order::Complete(request) => sampler.submit(request, reply.clone())?,
                    Order::Close(slot) => sampler.close(slot),
                    _ => return Ok(()),
                }
            }
        }))?;
        reporter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
