use std::path::Path;

use anyhow::{Result, ensure};
use arc_model::{Adapter, Backprop, Decoder, Row};
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::batches::divide;
use crate::loss::{self, Clipping, Sums};
use crate::optimizer::{AdamW, OptimizerSettings};
use crate::sample::Sample;

const OPTIMIZER_STATE: &str = "optimizer.safetensors";

/// The `[trainer]` section of a config. It trades memory for speed, and changes no gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainerSettings {
    /// Samples are packed into passes of up to this many tokens. A longer one goes alone.
    pub micro_batch_tokens: usize,
    /// Keep only each layer's input, and run the layer again in the backward pass.
    pub recompute: bool,
}

impl Default for TrainerSettings {
    fn default() -> Self {
        Self { micro_batch_tokens: 8192, recompute: true }
    }
}

/// What one update did.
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
        }
    }
}

/// An adapter in training.
pub struct Trainer<'a> {
    decoder: &'a Decoder,
    adapter: Adapter,
    settings: TrainerSettings,
    optimizer: AdamW,
    gradient: Tensor,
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
        Self { decoder, gradient: adapter.values().zeros_like(), adapter, settings, optimizer }
    }

    /// The adapter as it is now.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// How many updates have changed the adapter, those before a resume included.
    pub fn updates(&self) -> u64 {
        self.optimizer.updates
    }

    /// The gradient of the last update, before clipping.
    pub fn gradient(&self) -> &Tensor {
        &self.gradient
    }

    /// The present log-probabilities of a sample's targets.
    pub fn logprobs(&self, sample: &Sample) -> Result<Vec<f32>> {
        if sample.targets().next().is_none() {
            return Ok(Vec::new());
        }
        Ok(self.decoder.logprobs(Some(&self.adapter), &[sample.row(0)]).try_into()?)
    }

    /// One optimiser step. The loss is divided by the weight of all the samples together.
    /// If it or its gradient is not finite, this fails and the adapter stays as it was.
    pub fn update(&mut self, samples: &[Sample], clipping: &Clipping, rate: f64) -> Result<Update> {
        samples.iter().try_for_each(|sample| self.check(sample))?;
        let weights =
            || samples.iter().flat_map(|s| s.targets().map(|at| f64::from(s.weights[at])));
        let (trained_tokens, weight) = (weights().count(), weights().sum::<f64>());
        let _ = self.gradient.zero_();
        if trained_tokens == 0 {
            return Ok(Update::default());
        }
        let sums = self.accumulate(samples, clipping, weight);
        let total = |part: fn(&Sums) -> &Tensor| {
            Tensor::stack(&sums.iter().map(part).collect::<Vec<_>>(), 0)
                .sum(Kind::Double)
                .double_value(&[])
        };
        let update = Update {
            loss: total(|sums| &sums.loss) / weight,
            // In fp32 a CPU's running sum over millions of squares drifts.
            grad_norm: self.gradient.square().sum(Kind::Double).double_value(&[]).sqrt(),
            trained_tokens,
            sampler_gap: total(|sums| &sums.sampler_gap) / trained_tokens as f64,
            clipped: total(|sums| &sums.clipped) / trained_tokens as f64,
        };
        ensure!(
            update.loss.is_finite() && update.grad_norm.is_finite(),
            "the loss or its gradient is not finite; lower the learning rate"
        );
        self.optimizer.update(self.adapter.values(), &self.gradient, update.grad_norm, rate);
        Ok(update)
    }

    /// Writes the optimiser's state into `folder`.
    pub fn save_optimizer(&self, folder: &Path) -> Result<()> {
        self.optimizer.save(&folder.join(OPTIMIZER_STATE))
    }

    /// Reads what [`Trainer::save_optimizer`] wrote.
    pub fn load_optimizer(&mut self, folder: &Path) -> Result<()> {
        self.optimizer.load(&folder.join(OPTIMIZER_STATE))
    }

    fn accumulate(&self, samples: &[Sample], clipping: &Clipping, weight: f64) -> Vec<Sums> {
        let backprop = Backprop {
            decoder: self.decoder,
            adapter: &self.adapter,
            gradient: &self.gradient,
            recompute: self.settings.recompute,
        };
        let mut all_sums = Vec::new();
        for group in divide(samples, self.settings.micro_batch_tokens) {
            let mut prefix = (!group.prefix.is_empty()).then(|| backprop.prefix(group.prefix));
            for pack in &group.packs {
                let rows: Vec<Row> = pack.iter().map(|s| s.row(group.prefix.len())).collect();
                let counts: Vec<i64> = rows.iter().map(|row| row.targets.len() as i64).collect();
                backprop.accumulate(&rows, prefix.as_mut(), |logprobs| {
                    let mut losses = Vec::new();
                    for (sample, logprobs) in pack.iter().zip(logprobs.split_with_sizes(counts, 0))
                    {
                        let sums = loss::sums(sample, &logprobs, clipping);
                        all_sums.push(Sums { loss: sums.loss.detach(), ..sums });
                        losses.push(sums.loss);
                    }
                    Tensor::stack(&losses, 0).sum(Kind::Float) / weight
                });
            }
            if let Some(prefix) = prefix {
                backprop.finish(prefix);
            }
        }
        all_sums
    }

    fn check(&self, sample: &Sample) -> Result<()> {
        ensure!(sample.weights.len() == sample.ids.len(), "each token needs one weight");
        let vocabulary = self.decoder.config().vocabulary();
        let known = sample.ids.iter().all(|&id| (id as usize) < vocabulary);
        ensure!(known, "a token id lies past the model's {vocabulary} embeddings");
        if let Some(rl) = &sample.reinforcement {
            let targets = sample.targets().count();
            let mut lists = rl.old_logprobs.iter().chain([&rl.sampler_logprobs]);
            ensure!(
                lists.all(|list| list.len() == targets),
                "each target needs one log-probability"
            );
        }
        Ok(())
    }
}
