//! Divides a step's samples into micro-batches that fit in memory. The division does not change the
//! gradient.

use std::cmp::Reverse;

use arc_model::{ModelConfig, Row, SavedTensors, Workload};

use crate::sample::Sample;
use crate::shared_prefix::group_by_prompt;

/// Micro-batches whose samples all begin with `prefix`. The prefix may be empty.
pub(crate) struct MicroBatchGroup<'a> {
    pub(crate) prefix: &'a [u32],
    /// The sample indices of each micro-batch.
    micro_batches: Vec<Vec<usize>>,
}

impl MicroBatchGroup<'_> {
    /// The group's micro-batches. `samples` must be the samples that were divided.
    pub(crate) fn micro_batches<'a>(&'a self, samples: &'a [Sample]) -> Vec<MicroBatch<'a>> {
        let prefix_tokens = self.prefix.len();
        let micro_batch = |sample_indices: &'a Vec<usize>| {
            let rows =
                sample_indices.iter().map(|&index| samples[index].row(prefix_tokens)).collect();
            MicroBatch { sample_indices, rows, prefix_tokens }
        };
        self.micro_batches.iter().map(micro_batch).collect()
    }
}

/// The samples of one forward and backward pass.
pub(crate) struct MicroBatch<'a> {
    pub(crate) sample_indices: &'a [usize],
    /// For each sample, the tokens after the shared prefix.
    pub(crate) rows: Vec<Row<'a>>,
    prefix_tokens: usize,
}

impl MicroBatch<'_> {
    /// The number of targets in each row.
    pub(crate) fn target_counts(&self) -> Vec<i64> {
        self.rows.iter().map(|row| row.targets.len() as i64).collect()
    }

    /// The sizes from which the memory of the pass is planned.
    pub(crate) fn workload(&self, keep: SavedTensors) -> Workload {
        let longest_row = self.rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        Workload {
            tokens: self.rows.iter().map(|row| row.ids.len()).sum(),
            targets: self.rows.iter().map(|row| row.targets.len()).sum(),
            longest: self.prefix_tokens + longest_row,
            prefix: self.prefix_tokens,
            keep,
        }
    }
}

/// Divides `samples` into micro-batches of up to `max_tokens` tokens. A longer sample gets a
/// micro-batch to itself. Samples without targets are left out.
pub(crate) fn divide<'a>(
    samples: &'a [Sample],
    max_tokens: usize,
    model: &ModelConfig,
) -> Vec<MicroBatchGroup<'a>> {
    if model.packs_sequences() { packed(samples, max_tokens) } else { padded(samples, max_tokens) }
}

/// For a model that pads each row to the longest row of its micro-batch. Rows of similar length go
/// together, so that at most an eighth of a row is padding.
fn padded(samples: &[Sample], max_tokens: usize) -> Vec<MicroBatchGroup<'_>> {
    let lengths: Vec<usize> = samples.iter().map(|sample| sample.row(0).ids.len()).collect();
    let mut longest_first: Vec<usize> =
        (0..samples.len()).filter(|&index| lengths[index] > 0).collect();
    longest_first.sort_by_key(|&index| Reverse(lengths[index]));

    let has_room = |micro_batch: &[usize], length: usize| {
        let padded_length = lengths[micro_batch[0]];
        (micro_batch.len() + 1) * padded_length <= max_tokens && 8 * length >= 7 * padded_length
    };
    let mut micro_batches: Vec<Vec<usize>> = Vec::new();
    for index in longest_first {
        match micro_batches.last_mut() {
            Some(last) if has_room(last, lengths[index]) => last.push(index),
            _ => micro_batches.push(vec![index]),
        }
    }
    vec![MicroBatchGroup { prefix: &[], micro_batches }]
}

/// For a model that packs rows end to end. Adjacent samples with the same prompt, such as an RL
/// group, share the prompt. All other samples form a last group, which has no prefix.
fn packed(samples: &[Sample], max_tokens: usize) -> Vec<MicroBatchGroup<'_>> {
    let mut groups = Vec::new();
    let mut unshared = Vec::new();
    for group in group_by_prompt(samples) {
        if group.prefix.is_empty() {
            unshared.extend(group.sample_indices);
        } else {
            groups.push(pack_first_fit(samples, group.prefix, &group.sample_indices, max_tokens));
        }
    }
    groups.push(pack_first_fit(samples, &[], &unshared, max_tokens));
    groups
}

/// Puts each sample into the first micro-batch that has room for the sample's tokens after
/// `prefix`.
fn pack_first_fit<'a>(
    samples: &[Sample],
    prefix: &'a [u32],
    sample_indices: &[usize],
    max_tokens: usize,
) -> MicroBatchGroup<'a> {
    let mut micro_batches: Vec<Vec<usize>> = Vec::new();
    let mut used_tokens: Vec<usize> = Vec::new();
    for &index in sample_indices {
        let length = samples[index].row(prefix.len()).ids.len();
        match used_tokens.iter().position(|used| used + length <= max_tokens) {
            Some(first_fit) => {
                micro_batches[first_fit].push(index);
                used_tokens[first_fit] += length;
            }
            None => {
                micro_batches.push(vec![index]);
                used_tokens.push(length);
            }
        }
    }
    MicroBatchGroup { prefix, micro_batches }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_micro_batches_hold_similar_lengths_within_the_limit() {
        let mut samples = [70, 80, 69, 75, 300, 61, 60].map(|length| Sample {
            ids: vec![1; length],
            weights: vec![1.0; length],
            reinforcement: None,
        });
        // A sample without targets is left out.
        samples[3].weights.fill(0.0);

        assert_eq!(padded(&samples, 240)[0].micro_batches, [&[4][..], &[1, 0], &[2, 5], &[6]]);
        assert_eq!(padded(&samples, 159)[0].micro_batches, [&[4][..], &[1], &[0, 2], &[5, 6]]);
    }
}
