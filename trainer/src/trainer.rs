use arc_data::files::failure;
use std::path::Path;

use anyhow::{Result, ensure};
use arc_model::{Adapter, Decoder};
use serde::Serialize;
use tch::{Device, Kind, Tensor};

use crate::loss::{LossConfig, StepLoss};
use crate::optimizer::{AdamW, OptimizerSettings};
use crate::passes::{Passes, Totals, TrainerSettings};
use crate::sample::Sample;

const OPTIMIZER_STATE: &str = "optimizer.safetensors";
/// A CPU sums the gradient's norm over pieces of this length, so that no temporary is as large.
const PIECE: i64 = 1 << 22;

/// Training has diverged. The adapter that gave this is not worth saving.
#[derive(Debug, thiserror::Error)]
#[error("training has diverged")]
pub struct NotFinite;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Update {
    /// The loss per unit of weight, before the update.
    pub loss: f64,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// The tokens that were targets. If there were none, nothing has changed.
    pub trained_tokens: usize,
    /// RL: the mean absolute difference between the sampler's and the trainer's log-probabilities.
    pub sampler_gap: f64,
    /// RL: the share of targets whose ratio was clipped.
    pub clipped: f64,
    /// RL: the estimate of the KL divergence from the reference, if the loss has such a term.
    pub kl: f64,
}

impl Update {
    /// Several updates as one, each weighted by its trained tokens.
    pub fn mean(updates: &[Self]) -> Self {
        let trained_tokens: usize = updates.iter().map(|update| update.trained_tokens).sum();
        let mean = |of: fn(&Self) -> f64| {
            let sum = updates
                .iter()
                .fold(0.0, |sum, update| sum + of(update) * update.trained_tokens as f64);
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

pub struct Trainer<'a> {
    passes: Passes<'a>,
    adapter: Adapter,
    optimizer: AdamW,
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
        let passes = Passes { decoder, settings };
        Self { passes, gradient: adapter.values().zeros_like(), adapter, optimizer, retries: 0 }
    }

    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// How many updates have changed the adapter, those before a resume included.
    pub fn updates(&self) -> u64 {
        self.optimizer.updates
    }

    /// How often a rank has run out of memory, and got through with less kept.
    pub fn retries(&self) -> u64 {
        self.retries
    }

    /// If `updates` fails, the adapter and the optimiser are put back as they were. Their copies
    /// are held in the host's memory.
    pub fn all_or_nothing<T>(&mut self, updates: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let [mean, mean_square] = self.optimizer.moments();
        let mut tensors = [self.adapter.values(), mean, mean_square].map(Tensor::shallow_clone);
        let copies =
            tensors.each_ref().map(|own| own.to_device_(Device::Cpu, Kind::Float, false, true));
        let count = self.optimizer.updates;
        updates(self).inspect_err(|_| {
            tensors.iter_mut().zip(&copies).for_each(|(own, copy)| own.copy_(copy));
            self.optimizer.updates = count;
        })
    }

    /// The gradient of the last update, before clipping.
    pub fn gradient(&self) -> &Tensor {
        &self.gradient
    }

    /// One optimiser step in this process alone: [`Trainer::forward_backward`], then
    /// [`Trainer::apply`].
    pub fn update(&mut self, samples: &[Sample], config: LossConfig, rate: f64) -> Result<Update> {
        let passes = self.passes;
        let update = self.forward_backward(samples, config, |adapter, loss, gradient| {
            Ok(passes.forward_backward(adapter, samples, loss, gradient, &|| Ok(()))?.totals)
        })?;
        self.apply(&update, rate);
        Ok(update)
    }

    /// Finds the gradient of the samples' loss, and changes nothing else. `accumulate` does what
    /// [`Passes::forward_backward`] does, in one process or in many. It is given the loss of all the
    /// samples together, so that no division of them changes the gradient.
    pub fn forward_backward(
        &mut self,
        samples: &[Sample],
        config: LossConfig,
        accumulate: impl FnOnce(&Adapter, &StepLoss, &Tensor) -> Result<Totals>,
    ) -> Result<Update> {
        samples.iter().try_for_each(|sample| self.check(sample))?;
        let trained_tokens: usize = samples.iter().map(|sample| sample.targets().count()).sum();
        let _ = self.gradient.zero_();
        if trained_tokens == 0 {
            return Ok(Update::default());
        }
        let loss = config.over(samples);
        let totals = accumulate(&self.adapter, &loss, &self.gradient)?;
        self.retries += totals.retries;
        let update = Update {
            loss: totals.loss / loss.divisor,
            grad_norm: norm(&self.gradient),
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

    /// Steps along the gradient that was last measured, if that had any targets.
    pub fn apply(&mut self, measured: &Update, rate: f64) {
        if measured.trained_tokens > 0 {
            let (ops, values) = (self.passes.decoder.runtime().ops(), self.adapter.values());
            self.optimizer.update(ops, values, &self.gradient, measured.grad_norm, rate);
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

    fn check(&self, sample: &Sample) -> Result<()> {
        ensure!(sample.weights.len() == sample.ids.len(), "each token needs one weight");
        let vocabulary = self.passes.decoder.config().vocabulary();
        let known = sample.ids.iter().all(|&id| (id as usize) < vocabulary);
        ensure!(known, "a token id lies past the model's {vocabulary} embeddings");
        if let Some(rl) = &sample.reinforcement {
            let targets = sample.targets().count();
            let optional = rl.old_logprobs.iter().chain(&rl.reference_logprobs);
            let mut lists = optional.chain([&rl.sampler_logprobs]);
            let is_complete = lists.all(|list| list.len() == targets);
            ensure!(is_complete, "each target needs one log-probability");
        }
        Ok(())
    }
}

/// A GPU sums as a tree, in one launch. In fp32 a CPU's running sum over millions of squares drifts.
fn norm(flat: &Tensor) -> f64 {
    if flat.device().is_cuda() {
        return flat.norm().double_value(&[]);
    }
    let squares = flat.split(PIECE, 0).into_iter().map(|x| x.square().sum(Kind::Double));
    let squares = Tensor::stack(&squares.collect::<Vec<_>>(), 0).sum(Kind::Double);
    squares.double_value(&[]).sqrt()
}
