//! Divides a step's samples into passes that fit in memory. No division changes the gradient.

use std::cmp::Reverse;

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
/// Every rank with a part of a group computes its prompt, so a group stays whole where it can.
pub fn balance(samples: &[Sample], ranks: usize) -> Vec<Vec<usize>> {
    let length = |index: usize, prefix: &[u32]| samples[index].row(prefix.len()).ids.len();
    let cost = |(prefix, run): &(&[u32], Vec<usize>)| {
        prefix.len() + run.iter().map(|&index| length(index, prefix)).sum::<usize>()
    };
    let mut runs = runs(samples);
    runs.sort_by_cached_key(|run| Reverse(cost(run)));
    let nearly_fair = runs.iter().map(cost).sum::<usize>() * 21 / (20 * ranks);

    let (mut shares, mut loads) = (vec![Vec::new(); ranks], vec![0; ranks]);
    for run in runs {
        let (least, emptiest) = loads.iter().copied().zip(0..).min().expect("there is a rank");
        let choices =
            if least + cost(&run) <= nearly_fair { emptiest..emptiest + 1 } else { 0..ranks };
        let (prefix, mut indices) = run;
        indices.sort_by_cached_key(|&index| Reverse(length(index, prefix)));
        let mut unread = vec![prefix.len(); ranks];
        for index in indices {
            let with_it = |rank: usize| (loads[rank] + unread[rank] + length(index, prefix), rank);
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
        assert_eq!(balance(&samples[..3], 3), [[0], [1], [2]]);
    }
}
