//! Counts the FLOPs of training on samples, and divides samples among ranks so that every rank has
//! about the same FLOPs.

use std::cmp::Reverse;

use arc_model::Flops;

use crate::sample::Sample;
use crate::shared_prefix::{PromptGroup, group_by_prompt};

/// The fewest FLOPs that training on the samples takes: each shared prompt is counted once.
pub fn training_flops(samples: &[Sample], flops: Flops) -> f64 {
    let costs = Costs { samples, flops };
    group_by_prompt(samples).iter().map(|group| costs.group(group) as f64).sum()
}

/// Divides the samples among `ranks` ranks, and returns each rank's sample indices in ascending
/// order. Samples without targets go to no rank.
///
/// Every rank that has a sample of a group must run the group's prompt. So a group stays on one
/// rank, unless that would put the rank more than 5% over an equal share.
pub fn balance_by_flops(samples: &[Sample], ranks: usize, flops: Flops) -> Vec<Vec<usize>> {
    let costs = Costs { samples, flops };
    let mut groups = group_by_prompt(samples);
    groups.sort_by_cached_key(|group| Reverse(costs.group(group)));
    let total_cost: u128 = groups.iter().map(|group| costs.group(group)).sum();
    let load_limit = total_cost * 21 / (20 * ranks as u128);

    let mut shares = vec![Vec::new(); ranks];
    let mut loads: Vec<u128> = vec![0; ranks];
    for group in groups {
        let emptiest = (0..ranks).min_by_key(|&rank| loads[rank]).expect("there is a rank");
        let fits_whole = loads[emptiest] + costs.group(&group) <= load_limit;
        let candidates = if fits_whole { emptiest..emptiest + 1 } else { 0..ranks };

        // A rank pays for the prefix together with the first sample that it takes of this group.
        let PromptGroup { prefix, mut sample_indices } = group;
        let mut unpaid_prefix_cost = vec![costs.prefix(prefix); ranks];
        sample_indices.sort_by_cached_key(|&index| Reverse(costs.after_prefix(index, prefix)));
        for index in sample_indices {
            let rank = candidates
                .clone()
                .min_by_key(|&rank| loads[rank] + unpaid_prefix_cost[rank])
                .expect("there is a rank");
            loads[rank] += unpaid_prefix_cost[rank] + costs.after_prefix(index, prefix);
            unpaid_prefix_cost[rank] = 0;
            shares[rank].push(index);
        }
    }

    for share in &mut shares {
        share.sort_unstable();
    }
    shares
}

/// The training FLOPs of the parts of a batch, as integers so that they can be sorted.
struct Costs<'a> {
    samples: &'a [Sample],
    flops: Flops,
}

impl Costs<'_> {
    fn prefix(&self, prefix: &[u32]) -> u128 {
        self.flops.training(0, prefix.len(), 0) as u128
    }

    /// The cost of the part of a sample that follows `prefix`.
    fn after_prefix(&self, sample_index: usize, prefix: &[u32]) -> u128 {
        let row = self.samples[sample_index].row(prefix.len());
        self.flops.training(prefix.len(), row.ids.len(), row.targets.len()) as u128
    }

    /// The cost of a whole group on one rank.
    fn group(&self, group: &PromptGroup) -> u128 {
        let rows = group.sample_indices.iter().map(|&index| self.after_prefix(index, group.prefix));
        self.prefix(group.prefix) + rows.sum::<u128>()
    }
}
