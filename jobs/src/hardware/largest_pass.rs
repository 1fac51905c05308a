//! The largest forward and backward pass of a stage, which decides its peak memory.

use arc_model::{ModelConfig, Workload};
use arc_settings::Config;
use arc_trainer::{Sample, TrainerSettings};

use crate::datasets::SftData;

/// SFT's passes are looked at for so many steps. By then a full one has come up.
const STEPS_EXAMINED: u64 = 1000;

pub(crate) fn tokens_and_targets(sample: &Sample) -> (usize, usize) {
    (sample.ids.len(), sample.weights.iter().filter(|w| **w != 0.0).count())
}

/// SFT's pass with the most tokens, with `longest` set to the longest sample of all. Several short
/// samples, or those that share a prompt, can make a larger pass than the longest does.
pub(crate) fn of_sft(data: &SftData, config: &Config, shape: &ModelConfig) -> Workload {
    let Config { sft, trainer, run, .. } = config;
    let longest = data.training.iter().max_by_key(|sample| sample.ids.len());
    let (tokens, targets) = longest.map_or((0, 0), tokens_and_targets);
    let alone = Workload { tokens, targets, longest: tokens, prefix: 0, keep: trainer.keep() };

    let mut batches = data.batches(sft.batch_size, run.seed);
    let steps = 1..=sft.schedule(data.epoch_length()).steps.min(STEPS_EXAMINED);
    let passes = steps.flat_map(|step| trainer.workloads(&batches.at(step), shape));
    let size = |pass: &Workload| (pass.prefix + pass.tokens, pass.targets);
    let largest = passes.fold(alone, |most, pass| std::cmp::max_by_key(most, pass, size));
    Workload { longest: tokens, ..largest }
}

/// For so many rows of one length, which train all that follows their prefix.
pub(crate) fn of_equal_rows(
    rows: usize,
    prefix: usize,
    row_tokens: usize,
    trainer: TrainerSettings,
) -> Workload {
    let packed = (trainer.micro_batch_tokens / row_tokens.max(1)).clamp(1, rows.max(1));
    let tokens = packed * row_tokens;
    Workload { tokens, targets: tokens, longest: prefix + row_tokens, prefix, keep: trainer.keep() }
}

/// What becomes of a pass under settings that may be lower than those that it was found with.
pub(crate) fn within_limits(
    pass: Workload,
    max_tokens: usize,
    trainer: TrainerSettings,
) -> Workload {
    let longest = pass.longest.min(max_tokens);
    let prefix = pass.prefix.min(longest);
    let tokens = pass.tokens.min(trainer.micro_batch_tokens.max(longest - prefix));
    let targets = pass.targets.min(tokens);
    Workload { tokens, targets, longest, prefix, keep: trainer.keep() }
}
