//! Divides a step's samples into passes that fit in memory. No division changes the gradient.

use std::cmp::Reverse;

use arc_model::{Flops, ModelConfig};

use crate::sample::Sample;

/// A shorter prefix does not repay a forward and backward pass of its own.
const SHORTEST_SHARED_PREFIX: usize = 32;

/// Samples that begin with the same `prefix` tokens, in packs of their indices.
pub(crate) struct Group<'a> {
    pub(crate) prefix: &'a [u32],
    pub(crate) packs: Vec<Vec<usize>>,
}

/// Samples that train no token are left out. One longer than `pack_tokens` gets a pack to itself.
pub(crate) fn divide<'a>(
    samples: &'a [Sample],
    pack_tokens: usize,
    model: &ModelConfig,
) -> Vec<Group<'a>> {
    if model.is_native() { packed(samples, pack_tokens) } else { padded(samples, pack_tokens) }
}

/// For rows that are padded to the longest of their pack. At most an eighth of a row is padding.
fn padded(samples: &[Sample], pack_tokens: usize) -> Vec<Group<'_>> {
    let lengths = samples.iter().map(|sample| sample.row(0).ids.len()).enumerate();
    let mut lengths: Vec<_> = lengths.filter(|(_, length)| *length > 0).collect();
    lengths.sort_by_key(|(_, length)| Reverse(*length));
    let (mut packs, mut width) = (Vec::<Vec<usize>>::new(), 0);
    for (index, length) in lengths {
        match packs.last_mut() {
            Some(pack) if (pack.len() + 1) * width <= pack_tokens && 8 * length >= 7 * width => {
                pack.push(index);
            }
            _ => {
                packs.push(vec![index]);
                width = length;
            }
        }
    }
    vec![Group { prefix: &[], packs }]
}

/// For rows end to end. Neighbours with the same prompt, such as an RL group, share it.
fn packed(samples: &[Sample], pack_tokens: usize) -> Vec<Group<'_>> {
    let runs = runs(samples).into_iter();
    let (shared, single): (Vec<_>, Vec<_>) = runs.partition(|(prefix, _)| !prefix.is_empty());
    let single = (&[][..], single.into_iter().flat_map(|(_, run)| run).collect());
    let group = |(prefix, run): (_, Vec<usize>)| {
        let prefix: &[u32] = prefix;
        let lengths = run.into_iter().map(|i| (i, samples[i].row(prefix.len()).ids.len()));
        Group { prefix, packs: pack(lengths, pack_tokens) }
    };
    shared.into_iter().chain([single]).map(group).collect()
}

/// The least arithmetic that training on the samples takes, with each shared prompt counted once.
pub fn training_flops(samples: &[Sample], flops: Flops) -> f64 {
    let cost = |earlier, tokens, targets| flops.training(earlier, tokens, targets);
    runs(samples).iter().map(|run| run_cost(samples, run, &cost) as f64).sum()
}

/// Divides the samples' indices among `ranks` ranks, with about equal FLOPs. Every rank with a
/// part of a group computes its prompt, so a group stays whole where it can.
pub fn balance_by_flops(samples: &[Sample], ranks: usize, flops: Flops) -> Vec<Vec<usize>> {
    deal(samples, ranks, |earlier, tokens, targets| flops.training(earlier, tokens, targets))
}

/// The cost of so many tokens after so many earlier ones, with so many targets.
pub(crate) trait Cost: Fn(usize, usize, usize) -> f64 {}
impl<F: Fn(usize, usize, usize) -> f64> Cost for F {}

fn row_cost(sample: &Sample, prefix: &[u32], cost: &impl Cost) -> u128 {
    let row = sample.row(prefix.len());
    cost(prefix.len(), row.ids.len(), row.targets.len()) as u128
}

fn run_cost(samples: &[Sample], (prefix, run): &(&[u32], Vec<usize>), cost: &impl Cost) -> u128 {
    let rows = run.iter().map(|&index| row_cost(&samples[index], prefix, cost));
    cost(0, prefix.len(), 0) as u128 + rows.sum::<u128>()
}

pub(crate) fn deal(samples: &[Sample], ranks: usize, cost: impl Cost) -> Vec<Vec<usize>> {
    let of_row = |index: usize, prefix: &[u32]| row_cost(&samples[index], prefix, &cost);
    let of_run = |run: &(&[u32], Vec<usize>)| run_cost(samples, run, &cost);
    let mut runs = runs(samples);
    runs.sort_by_cached_key(|run| Reverse(of_run(run)));
    let nearly_fair = runs.iter().map(of_run).sum::<u128>() * 21 / (20 * ranks as u128);

    let (mut shares, mut loads) = (vec![Vec::new(); ranks], vec![0; ranks]);
    for run in runs {
        let (least, emptiest) = loads.iter().copied().zip(0..).min().expect("there is a rank");
        let choices =
            if least + of_run(&run) <= nearly_fair { emptiest..emptiest + 1 } else { 0..ranks };
        let (prefix, mut indices) = run;
        indices.sort_by_cached_key(|&index| Reverse(of_row(index, prefix)));
        let mut unread = vec![cost(0, prefix.len(), 0) as u128; ranks];
        for index in indices {
            let own = of_row(index, prefix);
            let with_it = |rank: usize| (loads[rank] + unread[rank] + own, rank);
            let (load, rank) = choices.clone().map(with_it).min().expect("there is a rank");
            (loads[rank], unread[rank]) = (load, 0);
            shares[rank].push(index);
        }
    }
    shares.iter_mut().for_each(|share| share.sort_unstable());
    shares
}

/// The samples with targets, in runs of the same prompt. With each, the prefix worth sharing.
fn runs(samples: &[Sample]) -> Vec<(&[u32], Vec<usize>)> {
    let prompts = samples.iter().enumerate().filter_map(|(index, sample)| {
        // It ends before the token that predicts the first target.
        Some((&sample.ids[..sample.targets().next()? - 1], index))
    });
    let prompts: Vec<(&[u32], usize)> = prompts.collect();
    let mut runs = Vec::new();
    for run in prompts.chunk_by(|a, b| a.0 == b.0) {
        let is_shared = run.len() > 1 && run[0].0.len() >= SHORTEST_SHARED_PREFIX;
        let prefix = if is_shared { run[0].0 } else { &[] };
        runs.push((prefix, run.iter().map(|(_, index)| *index).collect()));
    }
    runs
}

fn pack(lengths: impl Iterator<Item = (usize, usize)>, limit: usize) -> Vec<Vec<usize>> {
    let mut packs: Vec<(usize, Vec<usize>)> = Vec::new();
    for (index, length) in lengths {
        match packs.iter_mut().find(|(used, _)| used + length <= limit) {
            Some((used, pack)) => {
                *used += length;
                pack.push(index);
            }
            None => packs.push((length, vec![index])),
        }
    }
    packs.into_iter().map(|(_, pack)| pack).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_packs_hold_similar_lengths_within_the_limit() {
        let sample = |(length, weight)| Sample {
            ids: vec![1; length],
            weights: vec![weight; length],
            reinforcement: None,
        };
        let lengths =
            [(70, 1.0), (80, 1.0), (69, 1.0), (75, 0.0), (300, 1.0), (61, 1.0), (60, 1.0)];
        let samples = lengths.map(sample);
        assert_eq!(padded(&samples, 240)[0].packs, [&[4][..], &[1, 0], &[2, 5], &[6]]);
        assert_eq!(padded(&samples, 159)[0].packs, [&[4][..], &[1], &[0, 2], &[5, 6]]);
    }
}
