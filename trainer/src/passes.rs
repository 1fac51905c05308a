//! The forward and backward passes over one process's share of a step.

use std::ops::AddAssign;

use anyhow::Result;
use arc_model::{
    Adapter, Backprop, Decoder, Footprint, MemoryPlan, ModelConfig, OutOfMemory, Row, SavedTensors,
    Workload,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Device, Kind, Tensor};

use crate::batches::{Group, divide};
use crate::loss::{StepLoss, Sums};
use crate::sample::Sample;

/// The `[trainer]` section of a config. It trades memory for speed, and changes no gradient.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TrainerSettings {
    /// Samples are packed into passes of up to this many tokens. A longer one goes alone.
    #[default = 8192]
    pub micro_batch_tokens: usize,
    /// Gradient checkpointing: keep only each layer's input, and run the layer again in the
    /// backward pass. By default, as many activations are kept as fit.
    #[default = true]
    pub recompute: bool,
    /// Keep only those inputs, and in the host's memory. By default, what does not fit a GPU goes
    /// there.
    pub offload: bool,
}

impl TrainerSettings {
    /// What the forward pass keeps, unless the runtime has a memory budget.
    pub fn keep(&self) -> SavedTensors {
        match (self.recompute, self.offload) {
            (false, _) => SavedTensors::Activations,
            (true, false) => SavedTensors::Input,
            (true, true) => SavedTensors::InputOnHost,
        }
    }

    /// The passes that one rank divides these samples into.
    pub fn workloads(&self, samples: &[Sample], model: &ModelConfig) -> Vec<Workload> {
        let mut all = Vec::new();
        for Group { prefix, packs } in divide(samples, self.micro_batch_tokens, model) {
            for pack in packs {
                let (rows, _) = rows(samples, &pack, prefix.len());
                all.push(workload(&rows, prefix.len(), self.keep()));
            }
        }
        all
    }
}

/// Sums over the targets of some samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub(crate) loss: f64,
    pub(crate) sampler_gap: f64,
    pub(crate) clipped: f64,
    pub(crate) kl: f64,
    /// How many ranks ran out of memory at first.
    pub(crate) retries: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.loss += other.loss;
        self.sampler_gap += other.sampler_gap;
        self.clipped += other.clipped;
        self.kl += other.kl;
        self.retries += other.retries;
    }
}

/// What a training pass finds beside the gradient.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measured {
    pub totals: Totals,
    /// For each sample.
    pub targets: Vec<TargetScores>,
}

/// Of one sample, before the update. Only RL has them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TargetScores {
    pub logprobs: Vec<f32>,
    /// Summed over the targets.
    pub entropy: f64,
    /// How many the token mask left out.
    pub masked: usize,
}

/// Called before each pass. Its error ends the work.
pub type BeforePass<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Clone, Copy)]
struct Attempt<'a> {
    /// Memory ran out in the attempt before.
    is_retry: bool,
    before_pass: BeforePass<'a>,
}

/// Runs samples through a model. It keeps nothing from one call to the next.
#[derive(Clone, Copy)]
pub struct Passes<'a> {
    pub decoder: &'a Decoder,
    pub settings: TrainerSettings,
}

impl Passes<'_> {
    /// Adds the gradient of the samples' loss to a `gradient` of zeros, with libtorch's failures as
    /// errors. If memory runs out, the pass is tried again with each sample alone and the least kept.
    pub fn forward_backward(
        &self,
        adapter: &Adapter,
        samples: &[Sample],
        loss: &StepLoss,
        gradient: &Tensor,
        before_pass: BeforePass,
    ) -> Result<Measured> {
        self.with_retry(true, |passes, is_retry| {
            if is_retry {
                let _ = gradient.shallow_clone().zero_();
            }
            passes.run(adapter, samples, loss, gradient, Attempt { is_retry, before_pass })
        })
    }

    fn with_retry<T>(
        &self,
        with_backward: bool,
        work: impl Fn(&Self, bool) -> Result<T>,
    ) -> Result<T> {
        let settings = TrainerSettings { micro_batch_tokens: 1, recompute: true, offload: true };
        let attempt =
            |passes, is_retry| self.decoder.in_step(with_backward, || work(&passes, is_retry));
        attempt(*self, false).or_else(|error| match error.is::<OutOfMemory>() {
            true => attempt(Self { settings, ..*self }, true),
            false => Err(error),
        })
    }

    fn run(
        &self,
        adapter: &Adapter,
        samples: &[Sample],
        step_loss: &StepLoss,
        gradient: &Tensor,
        Attempt { is_retry, before_pass }: Attempt,
    ) -> Result<Measured> {
        let keep = self.settings.keep();
        let mut backprop = Backprop::new(self.decoder, adapter, gradient, keep);
        let footprint =
            Footprint { config: self.decoder.config(), runtime: self.decoder.runtime() };
        let plan = |work: &Workload, prefix| match is_retry {
            true => MemoryPlan::uniform(keep, footprint.config),
            false => footprint.plan(work, adapter.settings(), prefix),
        };
        let mut totals = Tensor::zeros([4], (Kind::Double, gradient.device()));
        let (entropy_use, mut scores) = (step_loss.entropy_use(samples), Vec::new());
        for group in divide(samples, self.settings.micro_batch_tokens, self.decoder.config()) {
            let start = group.prefix.len();
            let packs: Vec<_> = group.packs.iter().map(|pack| rows(samples, pack, start)).collect();
            // The prefix stays while every pack runs, so it must leave room for the largest.
            let works = packs.iter().map(|(rows, _)| workload(rows, start, keep));
            let Some(largest) = works.max_by_key(|work| work.tokens) else { continue };
            let prefix_plan = plan(&largest, None);
            backprop.set_plan(prefix_plan);
            let mut prefix = (start > 0).then(|| backprop.prefix(group.prefix));
            for (pack, (rows, counts)) in group.packs.iter().zip(packs) {
                before_pass()?;
                backprop.set_plan(plan(&workload(&rows, start, keep), Some(prefix_plan)));
                backprop.accumulate(&rows, prefix.as_mut(), entropy_use, |logprobs, entropies| {
                    let entropies = entropies.map(|all| all.split_with_sizes(&counts, 0));
                    let mut losses = Vec::new();
                    for (at, logprobs) in logprobs.split_with_sizes(&counts, 0).iter().enumerate() {
                        let (index, entropies) = (pack[at], entropies.as_ref().map(|all| &all[at]));
                        let Sums { loss, sampler_gap, clipped, kl, masked } =
                            step_loss.sums(&samples[index], logprobs, entropies);
                        totals += Tensor::stack(&[loss.detach(), sampler_gap, clipped, kl], 0);
                        losses.push(loss);
                        let entropy = entropies.map(|all| all.detach().sum(Kind::Float));
                        scores.extend(entropy.map(|sum| (index, logprobs.detach(), sum, masked)));
                    }
                    Tensor::stack(&losses, 0).sum(Kind::Float) / step_loss.divisor
                });
            }
            if let Some(prefix) = prefix {
                backprop.finish(prefix);
            }
        }
        // The host waits for a GPU here, and nowhere before.
        let totals = totals.to(Device::Cpu);
        let [loss, sampler_gap, clipped, kl] = [0, 1, 2, 3].map(|i| totals.double_value(&[i]));
        let totals = Totals { loss, sampler_gap, clipped, kl, retries: is_retry.into() };
        let mut targets = vec![TargetScores::default(); samples.len()];
        for (index, logprobs, entropy, masked) in scores {
            let (entropy, masked) = (entropy.double_value(&[]), masked.int64_value(&[]) as usize);
            targets[index] = TargetScores { logprobs: logprobs.try_into()?, entropy, masked };
        }
        Ok(Measured { totals, targets })
    }

    /// The log-probabilities of each sample's targets.
    pub fn logprobs(
        &self,
        adapter: Option<&Adapter>,
        samples: &[Sample],
        before_pass: BeforePass,
    ) -> Result<Vec<Vec<f32>>> {
        self.with_retry(false, |passes, _| passes.score(adapter, samples, before_pass))
    }

    fn score(
        &self,
        adapter: Option<&Adapter>,
        samples: &[Sample],
        before_pass: BeforePass,
    ) -> Result<Vec<Vec<f32>>> {
        let mut all = vec![Vec::new(); samples.len()];
        for group in divide(samples, self.settings.micro_batch_tokens, self.decoder.config()) {
            let context = self.decoder.context(adapter, group.prefix);
            for pack in &group.packs {
                before_pass()?;
                let (rows, counts) = rows(samples, pack, group.prefix.len());
                let logprobs = self.decoder.logprobs_after(adapter, &context, &rows);
                let mut logprobs = Vec::<f32>::try_from(logprobs)?.into_iter();
                for (&index, count) in pack.iter().zip(counts) {
                    all[index].extend(logprobs.by_ref().take(count as usize));
                }
            }
        }
        Ok(all)
    }
}

fn workload(rows: &[Row], prefix: usize, keep: SavedTensors) -> Workload {
    let lengths = || rows.iter().map(|row| row.ids.len());
    let targets = rows.iter().map(|row| row.targets.len()).sum();
    let longest = prefix + lengths().max().unwrap_or(0);
    Workload { tokens: lengths().sum(), targets, longest, prefix, keep }
}

/// A pack's rows from `start` on, and how many targets each has.
fn rows<'a>(samples: &'a [Sample], pack: &[usize], start: usize) -> (Vec<Row<'a>>, Vec<i64>) {
    let rows: Vec<Row> = pack.iter().map(|&index| samples[index].row(start)).collect();
    let counts = rows.iter().map(|row| row.targets.len() as i64).collect();
    (rows, counts)
}
