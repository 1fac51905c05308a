//! `sft.balance_ranks`: regroups the samples of a few neighbouring steps, so that each step gives
//! all ranks about the same work.
//!
//! A sample cannot be split, so in a random batch one long trace keeps the other ranks waiting. Here
//! the samples of all the steps are dealt into a bin for each step and rank, and bins of similar
//! cost make a step. The steps then differ in their numbers of samples, and little in their tokens.

/// The number of steps whose samples are regrouped together.
pub(crate) const WINDOW_STEPS: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct Bin {
    pub(crate) cost: f64,
    /// The indices of its samples.
    samples: Vec<usize>,
}

/// Deals samples with these `costs` into bins: the costliest first, and each into the emptiest bin.
pub(crate) fn deal(costs: &[f64], bin_count: usize) -> Vec<Bin> {
    let mut costliest_first: Vec<usize> = (0..costs.len()).collect();
    costliest_first.sort_by(|&a, &b| costs[b].total_cmp(&costs[a]));

    let mut bins = vec![Bin::default(); bin_count];
    for index in costliest_first {
        if let Some(emptiest) = bins.iter_mut().min_by(|a, b| a.cost.total_cmp(&b.cost)) {
            emptiest.cost += costs[index];
            emptiest.samples.push(index);
        }
    }
    bins
}

/// The indices of the samples of each of `steps` steps. No step is empty, given at least as many
/// samples as steps. The samples must be in a random order, which then decides the steps' order.
pub(crate) fn balance_steps(costs: &[f64], steps: usize, ranks: usize) -> Vec<Vec<usize>> {
    let bins_per_step = ranks.min(costs.len() / steps).max(1);
    let mut bins = deal(costs, steps * bins_per_step);
    bins.sort_by(|a, b| a.cost.total_cmp(&b.cost));

    let mut balanced = Vec::new();
    for of_one_step in bins.chunks(bins_per_step) {
        let mut samples: Vec<usize> =
            of_one_step.iter().flat_map(|bin| bin.samples.clone()).collect();
        samples.sort_unstable();
        balanced.push(samples);
    }
    balanced.sort();
    balanced
}

#[cfg(test)]
mod tests {
    use super::{balance_steps, deal};

    /// The share of the ranks' time in which they work.
    fn busy_share(costs: &[f64], steps: &[Vec<usize>], ranks: usize) -> f64 {
        let duration = |step: &Vec<usize>| {
            let step_costs: Vec<f64> = step.iter().map(|&index| costs[index]).collect();
            deal(&step_costs, ranks).iter().map(|bin| bin.cost).fold(0.0, f64::max)
        };
        costs.iter().sum::<f64>() / (ranks as f64 * steps.iter().map(duration).sum::<f64>())
    }

    #[test]
    fn sixteen_equal_samples_a_step_keep_seven_ranks_busy() {
        // Steps of 16 would take 3 units each, and so be 16 / 21 busy.
        let costs = [1.0; 8 * 16];
        let steps = balance_steps(&costs, 8, 7);

        let mut sizes: Vec<usize> = steps.iter().map(Vec::len).collect();
        sizes.sort_unstable();
        assert_eq!(sizes, [14, 14, 14, 14, 14, 16, 21, 21]);
        assert_eq!(busy_share(&costs, &steps, 7), 128.0 / (7.0 * 19.0));
    }

    #[test]
    fn every_sample_is_in_one_step_and_no_step_is_empty() {
        for samples in 3..80 {
            let costs: Vec<f64> =
                (0..samples).map(|index| (1 + index * index % 17) as f64).collect();
            let steps = balance_steps(&costs, 3, 4);

            assert_eq!(steps.len(), 3);
            assert!(steps.iter().all(|step| !step.is_empty()));
            let mut all = steps.concat();
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..samples));
        }
    }
}
