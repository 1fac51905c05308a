//! Divides a step's samples into passes that fit in memory. No division changes the gradient.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::sample::Sample;

/// A shorter prefix does not repay a forward and backward pass of its own.
const SHORTEST_SHARED_PREFIX: usize = 32;

/// Samples that begin with the same `prefix` tokens, in packs of their indices.
pub(crate) struct Group<'a> {
    pub(crate) prefix: &'a [u32],
    pub(crate) packs: Vec<Vec<usize>>,
}

/// Neighbours with the same prompt, such as an RL group, share it. Samples that train no token
/// are left out. A sample longer than `pack_tokens` gets a pack to itself.
pub(crate) fn divide(samples: &[Sample], pack_tokens: usize) -> Vec<Group<'_>> {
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

/// Deals the samples' indices to `ranks` ranks, so that each computes about as many tokens.
/// A shared prompt counts once for each rank that has any of its samples.
pub fn balance(samples: &[Sample], ranks: usize) -> Vec<Vec<usize>> {
    let runs = runs(samples);
    let mut items = Vec::new();
    for (run, (prefix, indices)) in runs.iter().enumerate() {
        items.extend(indices.iter().map(|&i| (samples[i].row(prefix.len()).ids.len(), run, i)));
    }
    items.sort_by_key(|&(length, ..)| Reverse(length));

    let (mut shares, mut loads) = (vec![Vec::new(); ranks], vec![0; ranks]);
    let mut prompts = HashSet::new();
    for (length, run, index) in items {
        let load_with_it = |rank: usize| {
            let prompt = if prompts.contains(&(rank, run)) { 0 } else { runs[run].0.len() };
            (loads[rank] + prompt + length, rank)
        };
        let (load, rank) = (0..ranks).map(load_with_it).min().expect("there is a rank");
        loads[rank] = load;
        prompts.insert((rank, run));
        shares[rank].push(index);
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
    use super::{Sample, balance};

    fn sample(prompt: usize, salt: u32, answer: usize) -> Sample {
        let weights = [vec![0.0; prompt], vec![1.0; answer]].concat();
        Sample { ids: vec![salt; prompt + answer], weights, reinforcement: None }
    }

    #[test]
    fn ranks_get_equal_tokens_and_not_equal_counts() {
        let samples = [99, 99, 399, 99, 99].map(|answer| sample(1, 0, answer));
        assert_eq!(balance(&samples, 2), [vec![2], vec![0, 1, 3, 4]]);
        assert_eq!(balance(&samples[..1], 3), [vec![0], vec![], vec![]]);
    }

    #[test]
    fn a_long_prompt_is_not_computed_twice_while_there_are_other_groups() {
        let samples = [0, 0, 0, 1, 1, 1].map(|group| sample(1000, group, 50));
        assert_eq!(balance(&samples, 2), [[0, 1, 2], [3, 4, 5]]);
    }
}
