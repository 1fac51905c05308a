//! The `sft` and `update` workloads: optimizer steps on token ids that the workload supplies.

use anyhow::Result;
use arc_model::{Adapter, Decoder};
use arc_trainer::{LossConfig, OptimizerSettings, Reinforcement, Sample, Trainer, TrainerSettings};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
pub(crate) struct Work {
    /// One batch for each optimizer step.
    steps: Vec<Vec<Trace>>,
    /// Whether to use gradient checkpointing.
    recompute: bool,
    learning_rate: f64,
}

#[derive(Deserialize)]
struct Trace {
    ids: Vec<u32>,
    /// Each token's weight in the loss.
    trained: Vec<f32>,
    /// Present for an RL episode, and absent for an SFT trace.
    advantage: Option<f32>,
}

impl Trace {
    fn into_sample(self) -> Sample {
        // The peer applies no importance weights. These tiny sampler log-probabilities push every
        // token's weight up to the cap of truncated importance sampling, which `run` sets to 1.
        let trained_count = self.trained.iter().filter(|weight| **weight > 0.0).count();
        let sampler_logprobs = vec![-100.0; trained_count];

        let reinforcement = self.advantage.map(|advantage| Reinforcement {
            advantages: vec![advantage; trained_count],
            sampler_logprobs,
            old_logprobs: None,
            reference_logprobs: None,
        });
        Sample { ids: self.ids, weights: self.trained, reinforcement }
    }
}

/// Answers with each step's metrics, which the benchmark compares with the peer's.
pub(crate) fn run(decoder: &Decoder, adapter: Adapter, work: Work) -> Result<Value> {
    let settings =
        TrainerSettings { recompute: work.recompute, micro_batch_tokens: 2048, offload: false };
    let mut trainer = Trainer::new(decoder, adapter, settings, OptimizerSettings::default());
    let mut loss_config = LossConfig::default();
    loss_config.clipping.sampler_weight = 1.0;

    let mut updates = Vec::new();
    for batch in work.steps {
        let samples: Vec<Sample> = batch.into_iter().map(Trace::into_sample).collect();
        updates.push(trainer.update(&samples, loss_config, work.learning_rate)?);
    }
    Ok(json!({"steps": updates}))
}
