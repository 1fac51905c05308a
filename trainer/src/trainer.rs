//! The trainer, which owns an adapter, its gradient and its optimiser.
//!
//! An update has two halves. [`Trainer::forward_backward`] computes the gradient, and
//! [`Trainer::apply`] takes the optimiser step.

use std::path::Path;

use anyhow::{Result, ensure};
use arc_data::files::failure;
use arc_model::{Adapter, Decoder};
use serde::Serialize;
use tch::{Device, Kind, Tensor};

use crate::loss::{LossConfig, StepLoss};
use crate::optimizer::{AdamW, OptimizerSettings};
use crate::passes::{Passes, Totals, TrainerSettings};
use crate::sample::{Sample, count_targets};

const OPTIMIZER_STATE: &str = "optimizer.safetensors";

/// On a CPU, the gradient's norm is summed over chunks of this length, so that no temporary tensor
/// is as large as the gradient.
const NORM_CHUNK_LENGTH: i64 = 1 << 22;

/// Marks the error for a loss or gradient that is NaN or infinite. The adapter that caused the
/// error is not worth saving.
#[derive(Debug, thiserror::Error)]
#[error("training has diverged")]
pub struct NotFinite;

/// The metrics of one update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Update {
    /// The loss per unit of weight, before the update.
    pub loss: f64,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// The number of targets. An update without targets changes nothing.
    pub trained_tokens: usize,
    /// RL: the mean absolute difference between the sampler's and the trainer's log-probabilities.
    pub sampler_gap: f64,
    /// RL: the fraction of targets whose ratio was clipped.
    pub clipped: f64,
    /// RL: the estimate of the KL divergence from the reference policy, if the loss has a KL term.
    pub kl: f64,
}

impl Update {
    /// Averages the metrics of several updates, each weighted by its trained tokens. The token
    /// counts are summed.
    pub fn mean(updates: &[Self]) -> Self {
        let trained_tokens: usize = updates.iter().map(|update| update.trained_tokens).sum();
        let mean = |metric: fn(&Self) -> f64| {
            let mut sum = 0.0;
            for update in updates {
                sum += metric(update) * update.trained_tokens as f64;
            }
            sum / trained_tokens.max(1) as f64
        };
        Self {
            loss: mean(|update| update.loss),
            grad_norm: mean(|update| update.grad_norm),
            trained_tokens,
            sampler_gap: mean(|update| update.sampler_gap),
            clipped: mean(|update| update.clipped),
            kl: mean(|update| update.kl),
        }
    }
}

/// Trains a LoRA adapter on a frozen model.
pub struct Trainer<'a> {
    passes: Passes<'a>,
    adapter: Adapter,
    optimizer: AdamW,
    /// `[parameters]`, in the same layout as the adapter's values.
    gradient: Tensor,
    retries: u64,
}

impl<'a> Trainer<'a> {
    /// Starts with fresh optimiser state.
    pub fn new(
        decoder: &'a Decoder,
        adapter: Adapter,
        settings: TrainerSettings,
        optimizer: OptimizerSettings,
    ) -> Self {
        let optimizer = AdamW::new(optimizer, adapter.values());
        let gradient = adapter.values().zeros_like();
        Self { passes: Passes { decoder, settings }, adapter, optimizer, gradient, retries: 0 }
    }

    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// The number of updates that have changed the adapter, including the updates before a resume.
    pub fn updates(&self) -> u64 {
        self.optimizer.updates
    }

    /// How often a rank has run out of memory and then succeeded with the smallest settings.
    pub fn retries(&self) -> u64 {
        self.retries
    }

    /// Runs `updates`. If that function fails, the adapter and the optimiser are restored to their
    /// earlier state, from backups in the host's memory.
    pub fn all_or_nothing<T>(&mut self, updates: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let [mean, mean_square] = self.optimizer.moments();
        let mut state = [self.adapter.values(), mean, mean_square].map(Tensor::shallow_clone);
        let backups = state.each_ref().map(copy_to_host);
        let update_count = self.optimizer.updates;

        let result = updates(self);
        if result.is_err() {
            for (tensor, backup) in state.iter_mut().zip(&backups) {
                tensor.copy_(backup);
            }
            self.optimizer.updates = update_count;
        }
        result
    }

    /// The gradient of the last update, before clipping.
    pub fn gradient(&self) -> &Tensor {
        &self.gradient
    }

    /// One optimiser step in this process alone: [`Trainer::forward_backward`], then
    /// [`Trainer::apply`].
    pub fn update(
        &mut self,
        samples: &[Sample],
        config: LossConfig,
        learning_rate: f64,
    ) -> Result<Update> {
        let passes = self.passes;
        let update = self.forward_backward(samples, config, |adapter, loss, gradient| {
            let measured = passes.forward_backward(adapter, samples, loss, gradient, &|| Ok(()))?;
            Ok(measured.totals)
        })?;
        self.apply(&update, learning_rate);
        Ok(update)
    }

    /// Computes the gradient of the samples' loss, and leaves the adapter unchanged.
    ///
    /// `accumulate` must do what [`Passes::forward_backward`] does, in one process or in many. It
    /// is given a loss that is normalised over all the samples, so it may divide the samples in any
    /// way.
    pub fn forward_backward(
        &mut self,
        samples: &[Sample],
        config: LossConfig,
        accumulate: impl FnOnce(&Adapter, &StepLoss, &Tensor) -> Result<Totals>,
    ) -> Result<Update> {
        for sample in samples {
            self.validate(sample)?;
        }
        let trained_tokens = count_targets(samples);
        let _ = self.gradient.zero_();
        if trained_tokens == 0 {
            return Ok(Update::default());
        }

        let loss = config.over(samples);
        let totals = accumulate(&self.adapter, &loss, &self.gradient)?;
        self.retries += totals.retries;

        let update = Update {
            loss: totals.loss / loss.divisor,
            grad_norm: l2_norm(&self.gradient),
            trained_tokens,
            sampler_gap: totals.sampler_gap / trained_tokens as f64,
            clipped: totals.clipped / trained_tokens as f64,
            kl: totals.kl / trained_tokens as f64,
        };
        if !update.loss.is_finite() || !update.grad_norm.is_finite() {
            let hint = "lower the learning rate, and run the command again; if that fails at once, \
                delete the newest checkpoint";
            return Err(failure("the loss or its gradient is not finite", hint).context(NotFinite));
        }
        Ok(update)
    }

    /// Takes an optimiser step with the gradient of the last [`Trainer::forward_backward`], whose
    /// result is `update`. Does nothing if that call had no targets.
    pub fn apply(&mut self, update: &Update, learning_rate: f64) {
        if update.trained_tokens > 0 {
            let ops = self.passes.decoder.runtime().ops();
            let parameters = self.adapter.values();
            self.optimizer.update(ops, parameters, &self.gradient, update.grad_norm, learning_rate);
        }
    }

    /// Writes the optimiser's state into `folder`.
    pub fn save_optimizer(&self, folder: &Path) -> Result<()> {
        self.optimizer.save(&folder.join(OPTIMIZER_STATE))
    }

    /// Reads what [`Trainer::save_optimizer`] wrote.
    pub fn load_optimizer(&mut self, folder: &Path) -> Result<()> {
        self.optimizer.load(&folder.join(OPTIMIZER_STATE))
    }

    fn validate(&self, sample: &Sample) -> Result<()> {
        ensure!(sample.weights.len() == sample.ids.len(), "each token needs one weight");

        let vocabulary = self.passes.decoder.config().vocabulary();
        let ids_are_known = sample.ids.iter().all(|&id| (id as usize) < vocabulary);
        ensure!(ids_are_known, "a token id lies past the model's {vocabulary} embeddings");

        if let Some(reinforcement) = &sample.reinforcement {
            let targets = sample.targets().count();
            let lists = [
                Some(&reinforcement.advantages),
                Some(&reinforcement.sampler_logprobs),
                reinforcement.old_logprobs.as_ref(),
                reinforcement.reference_logprobs.as_ref(),
            ];
            for list in lists.into_iter().flatten() {
                ensure!(
                    list.len() == targets,
                    "each target needs an advantage and a log-probability"
                );
            }
        }
        Ok(())
    }
}

/// Makes a copy even if the tensor is already in the host's memory.
fn copy_to_host(tensor: &Tensor) -> Tensor {
    let non_blocking = false;
    let always_copy = true;
    tensor.to_device_(Device::Cpu, Kind::Float, non_blocking, always_copy)
}

/// A GPU sums the squares as a tree, which is accurate and takes one kernel launch. A CPU's running
/// sum over millions of squares drifts in fp32, so on a CPU the sum is taken in fp64.
fn l2_norm(flat: &Tensor) -> f64 {
    if flat.device().is_cuda() {
        return flat.norm().double_value(&[]);
    }
    let chunks = flat.split(NORM_CHUNK_LENGTH, 0);
    let chunk_sums: Vec<Tensor> =
        chunks.iter().map(|chunk| chunk.square().sum(Kind::Double)).collect();
    let sum_of_squares = Tensor::stack(&chunk_sums, 0).sum(Kind::Double);
    sum_of_squares.double_value(&[]).sqrt()
}
