//! The forward and backward passes over one rank's share of a step, one micro-batch at a time.

use std::ops::AddAssign;

use anyhow::Result;
use arc_model::{
    Adapter, Backprop, Decoder, Footprint, MemoryPlan, ModelConfig, OutOfMemory, SavedTensors,
    Workload,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use tch::{Device, Kind, Tensor};

use crate::loss::{SampleSums, StepLoss};
use crate::micro_batches::{MicroBatch, divide};
use crate::sample::Sample;

/// The `[trainer]` section of a config. These settings trade memory for speed, and do not change
/// the gradient.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TrainerSettings {
    /// Samples are packed into micro-batches of up to this many tokens. A longer sample gets a
    /// micro-batch to itself.
    #[default = 8192]
    pub micro_batch_tokens: usize,
    /// Gradient checkpointing: keep only each layer's input, and run the layer again in the
    /// backward pass. By default, as many activations are kept as fit.
    #[default = true]
    pub recompute: bool,
    /// Keep only each layer's input, and move it to the host's memory. By default, only the inputs
    /// that do not fit on the GPU are moved.
    pub offload: bool,
}

impl TrainerSettings {
    /// The settings that need the least memory: each sample alone, with its activations offloaded.
    const LEAST_MEMORY: Self = Self { micro_batch_tokens: 1, recompute: true, offload: true };

    /// What the forward pass saves for the backward pass, unless the runtime has a memory budget.
    pub fn keep(&self) -> SavedTensors {
        if !self.recompute {
            SavedTensors::Activations
        } else if self.offload {
            SavedTensors::InputOnHost
        } else {
            SavedTensors::Input
        }
    }

    /// The sizes of the micro-batches into which one rank would divide `samples`.
    pub fn workloads(&self, samples: &[Sample], model: &ModelConfig) -> Vec<Workload> {
        let mut workloads = Vec::new();
        for group in divide(samples, self.micro_batch_tokens, model) {
            for micro_batch in group.micro_batches(samples) {
                workloads.push(micro_batch.workload(self.keep()));
            }
        }
        workloads
    }
}

/// The loss and the metrics, summed over the targets of some samples. The totals of several ranks
/// add up.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub(crate) loss: f64,
    pub(crate) sampler_gap: f64,
    pub(crate) clipped: f64,
    pub(crate) kl: f64,
    /// The number of ranks that ran out of memory and had to retry.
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

/// What [`Passes::forward_backward`] computes beside the gradient.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measured {
    pub totals: Totals,
    /// An entry for each sample.
    pub targets: Vec<TargetScores>,
}

/// How the model scored one sample's targets before the update. Only RL fills in the fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TargetScores {
    /// The log-probability of each target.
    pub logprobs: Vec<f32>,
    /// The entropy, summed over the targets.
    pub entropy: f64,
    /// The number of targets that the token mask left out.
    pub masked: usize,
}

/// A hook that is called before each micro-batch. An error from the hook aborts the work.
pub type BeforePass<'a> = &'a dyn Fn() -> Result<()>;

/// Runs samples through a model. It keeps no state from one call to the next.
#[derive(Clone, Copy)]
pub struct Passes<'a> {
    pub decoder: &'a Decoder,
    pub settings: TrainerSettings,
}

impl Passes<'_> {
    /// Adds the gradient of the samples' loss to `gradient`, which must start as zeros. Failures in
    /// libtorch are returned as errors. If memory runs out, all samples are run once more, with the
    /// settings that need the least memory.
    pub fn forward_backward(
        &self,
        adapter: &Adapter,
        samples: &[Sample],
        loss: &StepLoss,
        gradient: &Tensor,
        before_pass: BeforePass,
    ) -> Result<Measured> {
        let with_backward = true;
        self.retry_if_out_of_memory(with_backward, |attempt| {
            if attempt.is_retry {
                let _ = gradient.shallow_clone().zero_();
            }
            attempt.forward_backward(adapter, samples, loss, gradient, before_pass)
        })
    }

    /// The log-probabilities of each sample's targets. Without an adapter, the base model is used.
    pub fn logprobs(
        &self,
        adapter: Option<&Adapter>,
        samples: &[Sample],
        before_pass: BeforePass,
    ) -> Result<Vec<Vec<f32>>> {
        let with_backward = false;
        self.retry_if_out_of_memory(with_backward, |attempt| {
            attempt.logprobs(adapter, samples, before_pass)
        })
    }

    fn retry_if_out_of_memory<T>(
        &self,
        with_backward: bool,
        work: impl Fn(Attempt) -> Result<T>,
    ) -> Result<T> {
        let decoder = self.decoder;
        let first = Attempt { decoder, settings: self.settings, is_retry: false };
        match decoder.in_step(with_backward, || work(first)) {
            Err(error) if error.is::<OutOfMemory>() => {
                let retry =
                    Attempt { settings: TrainerSettings::LEAST_MEMORY, is_retry: true, ..first };
                decoder.in_step(with_backward, || work(retry))
            }
            result => result,
        }
    }
}

/// One try at running all samples.
#[derive(Clone, Copy)]
struct Attempt<'a> {
    decoder: &'a Decoder,
    settings: TrainerSettings,
    /// Whether the previous attempt ran out of memory.
    is_retry: bool,
}

impl Attempt<'_> {
    fn forward_backward(
        &self,
        adapter: &Adapter,
        samples: &[Sample],
        step_loss: &StepLoss,
        gradient: &Tensor,
        before_pass: BeforePass,
    ) -> Result<Measured> {
        let keep = self.settings.keep();
        let entropy_use = step_loss.entropy_use(samples);
        let mut backprop = Backprop::new(self.decoder, adapter, gradient, keep);
        let mut accumulator = LossAccumulator::new(samples, step_loss, gradient.device());

        for group in divide(samples, self.settings.micro_batch_tokens, self.decoder.config()) {
            let micro_batches = group.micro_batches(samples);

            // The prefix's activations stay in memory while all of the group's micro-batches run,
            // so the prefix must leave room for the largest micro-batch.
            let workloads = micro_batches.iter().map(|micro_batch| micro_batch.workload(keep));
            let Some(largest) = workloads.max_by_key(|workload| workload.tokens) else { continue };
            let prefix_plan = self.memory_plan(adapter, &largest, None);
            backprop.set_plan(prefix_plan);
            let mut prefix = (!group.prefix.is_empty()).then(|| backprop.prefix(group.prefix));

            for micro_batch in &micro_batches {
                before_pass()?;
                let workload = micro_batch.workload(keep);
                backprop.set_plan(self.memory_plan(adapter, &workload, Some(prefix_plan)));
                backprop.accumulate(
                    &micro_batch.rows,
                    prefix.as_mut(),
                    entropy_use,
                    |logprobs, entropies| {
                        accumulator.add_micro_batch(micro_batch, logprobs, entropies)
                    },
                );
            }

            // The backward pass through the prefix runs once, for the gradients of all
            // micro-batches.
            if let Some(prefix) = prefix {
                backprop.finish(prefix);
            }
        }

        let mut measured = accumulator.read_back()?;
        measured.totals.retries = u64::from(self.is_retry);
        Ok(measured)
    }

    /// Chooses the layers that recompute or offload. A retry ignores the runtime's memory budget,
    /// and does both in all layers.
    fn memory_plan(
        &self,
        adapter: &Adapter,
        workload: &Workload,
        prefix_plan: Option<MemoryPlan>,
    ) -> MemoryPlan {
        let config = self.decoder.config();
        if self.is_retry {
            return MemoryPlan::uniform(workload.keep, config);
        }
        let footprint = Footprint { config, runtime: self.decoder.runtime() };
        footprint.plan(workload, adapter.settings(), prefix_plan)
    }

    fn logprobs(
        &self,
        adapter: Option<&Adapter>,
        samples: &[Sample],
        before_pass: BeforePass,
    ) -> Result<Vec<Vec<f32>>> {
        let mut by_sample = vec![Vec::new(); samples.len()];
        for group in divide(samples, self.settings.micro_batch_tokens, self.decoder.config()) {
            let context = self.decoder.context(adapter, group.prefix);
            for micro_batch in group.micro_batches(samples) {
                before_pass()?;
                // [targets of all rows]
                let logprobs = self.decoder.logprobs_after(adapter, &context, &micro_batch.rows);
                let mut logprobs = Vec::<f32>::try_from(logprobs)?.into_iter();
                for (&index, row) in micro_batch.sample_indices.iter().zip(&micro_batch.rows) {
                    by_sample[index].extend(logprobs.by_ref().take(row.targets.len()));
                }
            }
        }
        Ok(by_sample)
    }
}

/// Computes each micro-batch's loss, and collects the metrics. The metrics stay on the device until
/// the end, so that the host does not wait for the GPU between micro-batches.
struct LossAccumulator<'a> {
    samples: &'a [Sample],
    step_loss: &'a StepLoss,
    /// `[4]` in fp64: the loss, `sampler_gap`, `clipped` and `kl` of [`Totals`].
    totals: Tensor,
    scores: Vec<DeviceScores>,
}

/// One sample's [`TargetScores`], still on the device.
struct DeviceScores {
    sample_index: usize,
    /// `[targets]`
    logprobs: Tensor,
    entropy: Tensor,
    masked: Tensor,
}

impl<'a> LossAccumulator<'a> {
    fn new(samples: &'a [Sample], step_loss: &'a StepLoss, device: Device) -> Self {
        let totals = Tensor::zeros([4], (Kind::Double, device));
        Self { samples, step_loss, totals, scores: Vec::new() }
    }

    /// Returns the micro-batch's part of the step's loss, as a scalar. `logprobs` and `entropies`
    /// are `[targets of all rows]`.
    fn add_micro_batch(
        &mut self,
        micro_batch: &MicroBatch,
        logprobs: &Tensor,
        entropies: Option<&Tensor>,
    ) -> Tensor {
        let target_counts = micro_batch.target_counts();
        let entropies_by_row =
            entropies.map(|entropies| entropies.split_with_sizes(&target_counts, 0));
        let logprobs_by_row = logprobs.split_with_sizes(&target_counts, 0);

        let mut losses = Vec::new();
        for (row, &sample_index) in micro_batch.sample_indices.iter().enumerate() {
            let logprobs = &logprobs_by_row[row];
            let entropies = entropies_by_row.as_ref().map(|by_row| &by_row[row]);
            let SampleSums { loss, sampler_gap, clipped, kl, masked } =
                self.step_loss.sample_sums(&self.samples[sample_index], logprobs, entropies);

            self.totals += Tensor::stack(&[loss.detach(), sampler_gap, clipped, kl], 0);
            losses.push(loss);
            if let Some(entropies) = entropies {
                let entropy = entropies.detach().sum(Kind::Float);
                self.scores.push(DeviceScores {
                    sample_index,
                    logprobs: logprobs.detach(),
                    entropy,
                    masked,
                });
            }
        }
        Tensor::stack(&losses, 0).sum(Kind::Float) / self.step_loss.divisor
    }

    /// Copies the metrics to the host. This is the first point at which the host waits for the GPU.
    fn read_back(self) -> Result<Measured> {
        let sums = self.totals.to(Device::Cpu);
        let totals = Totals {
            loss: sums.double_value(&[0]),
            sampler_gap: sums.double_value(&[1]),
            clipped: sums.double_value(&[2]),
            kl: sums.double_value(&[3]),
            retries: 0,
        };

        let mut targets = vec![TargetScores::default(); self.samples.len()];
        for scores in self.scores {
            targets[scores.sample_index] = TargetScores {
                entropy: scores.entropy.double_value(&[]),
                masked: scores.masked.int64_value(&[]) as usize,
                logprobs: scores.logprobs.try_into()?,
            };
        }
        Ok(Measured { totals, targets })
    }
}
