//! Finds a stage's largest micro-batch, whose forward and backward pass decides its peak memory.

use arc_model::{ModelConfig, Workload};
use arc_settings::Config;
use arc_trainer::{Sample, TrainerSettings};

use crate::datasets::sft_data::SftData;

/// The number of SFT steps whose micro-batches are examined. A full micro-batch has come up by then.
const STEPS_EXAMINED: u64 = 1000;

#[derive(Clone, Copy, Default)]
pub(crate) struct SampleSize {
    pub(crate) tokens: usize,
    /// The tokens that have a loss.
    pub(crate) targets: usize,
}

impl SampleSize {
    pub(crate) fn of(sample: &Sample) -> Self {
        let targets = sample.weights.iter().filter(|weight| **weight != 0.0).count();
        Self { tokens: sample.ids.len(), targets }
    }
}

/// SFT's pass with the most tokens, with `longest` set to the longest sample of all. Several short
/// samples, or samples that share a prompt, can make a larger pass than the longest sample does.
pub(super) fn of_sft(data: &SftData, config: &Config, shape: &ModelConfig) -> Workload {
    let Config { sft, trainer, .. } = config;
    let longest_sample = data.training.iter().max_by_key(|sample| sample.ids.len());
    let SampleSize { tokens, targets } = longest_sample.map(SampleSize::of).unwrap_or_default();
    let mut largest =
        Workload { tokens, targets, longest: tokens, prefix: 0, keep: trainer.keep() };

    let size_of = |pass: &Workload| (pass.prefix + pass.tokens, pass.targets);
    let mut batches = data.batches(config, shape);
    let steps = sft.schedule(data.epoch_length()).steps.min(STEPS_EXAMINED);
    for step in 1..=steps {
        for pass in trainer.workloads(&batches.at(step), shape) {
            if size_of(&pass) >= size_of(&largest) {
                largest = pass;
            }
        }
    }
    Workload { longest: tokens, ..largest }
}

/// The largest pass over `rows` sequences that share `prefix` tokens. Each sequence has `row_tokens`
/// tokens of its own, and all of those have a loss.
pub(super) fn of_equal_rows(
    rows: usize,
    prefix: usize,
    row_tokens: usize,
    trainer: TrainerSettings,
) -> Workload {
    let rows_per_pass = (trainer.micro_batch_tokens / row_tokens.max(1)).clamp(1, rows.max(1));
    let tokens = rows_per_pass * row_tokens;
    Workload { tokens, targets: tokens, longest: prefix + row_tokens, prefix, keep: trainer.keep() }
}

/// Shrinks a pass to a `max_tokens` and a micro-batch size that may be lower than those that the pass
/// was found under.
pub(super) fn within_limits(
    pass: Workload,
    max_tokens: usize,
    trainer: TrainerSettings,
) -> Workload {
    let longest = pass.longest.min(max_tokens);
    let prefix = pass.prefix.min(longest);
    // One sequence is never split, even if it is longer than a micro-batch.
    let tokens = pass.tokens.min(trainer.micro_batch_tokens.max(longest - prefix));
    let targets = pass.targets.min(tokens);
    Workload { tokens, targets, longest, prefix, keep: trainer.keep() }
}
