//! The order in which SFT sees its samples.
//!
//! Training goes through an endless sequence of shuffled epochs. The sample at any position follows
//! from the seed alone, so a resumed run needs no stored random state.

use std::ops::Range;

use arc_model::Flops;
use arc_settings::SftSettings;
use arc_trainer::{Sample, training_flops};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::balanced_steps::{WINDOW_STEPS, balance_steps};

/// One dataset's part of the training samples, and of each epoch.
#[derive(Clone, Debug)]
pub(super) struct DatasetShare {
    /// The indices of the dataset's samples among all training samples.
    pub(super) samples: Range<usize>,
    /// The number of its samples in one epoch, which is its size times its weight.
    pub(super) per_epoch: usize,
}

/// The batch of each step. Steps count from 1.
pub(crate) struct Batches<'a> {
    samples: &'a [Sample],
    order: SampleOrder<'a>,
    batch_size: u64,
    /// `sft.balance_ranks`.
    balance_ranks: Option<usize>,
    flops: Flops,
}

impl<'a> Batches<'a> {
    pub(super) fn new(
        samples: &'a [Sample],
        shares: &'a [DatasetShare],
        settings: &SftSettings,
        seed: u64,
        flops: Flops,
    ) -> Self {
        Self {
            samples,
            order: SampleOrder::new(shares, seed),
            batch_size: settings.batch_size as u64,
            balance_ranks: settings.balanced_ranks(),
            flops,
        }
    }

    /// The batch of `step`. No batch spans two epochs, so an epoch's last batch may be short.
    pub(crate) fn at(&mut self, step: u64) -> Vec<Sample> {
        let Some(ranks) = self.balance_ranks else {
            return self.samples_at(self.positions(step)).into_iter().cloned().collect();
        };

        let window = self.window_of(step);
        let positions = self.positions(window.start).start..self.positions(window.end - 1).end;
        let samples = self.samples_at(positions);
        let cost_of = |sample: &&Sample| training_flops(std::slice::from_ref(*sample), self.flops);
        let costs: Vec<f64> = samples.iter().map(cost_of).collect();

        let steps = balance_steps(&costs, (window.end - window.start) as usize, ranks);
        steps[(step - window.start) as usize].iter().map(|&index| samples[index].clone()).collect()
    }

    fn samples_at(&mut self, positions: Range<u64>) -> Vec<&'a Sample> {
        positions.map(|position| &self.samples[self.order.index_at(position)]).collect()
    }

    /// The steps that `step` exchanges samples with, which are all of one epoch.
    fn window_of(&self, step: u64) -> Range<u64> {
        let steps_per_epoch = (self.order.epoch_length() as u64).div_ceil(self.batch_size);
        let step_in_epoch = (step - 1) % steps_per_epoch;
        let start = step - step_in_epoch % WINDOW_STEPS as u64;
        let epoch_end = step - step_in_epoch + steps_per_epoch;
        start..epoch_end.min(start + WINDOW_STEPS as u64)
    }

    /// How many epochs have been trained once `step` is done.
    pub(crate) fn epochs_after(&self, step: u64) -> f64 {
        self.positions(step).end as f64 / self.order.epoch_length() as f64
    }

    /// The positions of a step's samples in the endless sequence.
    fn positions(&self, step: u64) -> Range<u64> {
        let epoch_length = self.order.epoch_length() as u64;
        let steps_per_epoch = epoch_length.div_ceil(self.batch_size);
        let epoch_start = (step - 1) / steps_per_epoch * epoch_length;
        let start_in_epoch = (step - 1) % steps_per_epoch * self.batch_size;
        let end_in_epoch = epoch_length.min(start_in_epoch + self.batch_size);
        epoch_start + start_in_epoch..epoch_start + end_in_epoch
    }
}

/// The endless sequence of sample indices. It holds one epoch at a time.
struct SampleOrder<'a> {
    shares: &'a [DatasetShare],
    seed: u64,
    /// The number of the epoch that `indices` holds.
    epoch: Option<usize>,
    indices: Vec<usize>,
}

impl<'a> SampleOrder<'a> {
    fn new(shares: &'a [DatasetShare], seed: u64) -> Self {
        Self { shares, seed, epoch: None, indices: Vec::new() }
    }

    fn epoch_length(&self) -> usize {
        self.shares.iter().map(|share| share.per_epoch).sum()
    }

    fn index_at(&mut self, position: u64) -> usize {
        let epoch = position as usize / self.epoch_length();
        if self.epoch != Some(epoch) {
            self.indices = self.shuffled_epoch(epoch);
            self.epoch = Some(epoch);
        }
        self.indices[position as usize % self.epoch_length()]
    }

    fn shuffled_epoch(&self, epoch: usize) -> Vec<usize> {
        let mut indices: Vec<usize> =
            self.shares.iter().flat_map(|share| self.part_of_epoch(share, epoch)).collect();
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(epoch as u64 + 1);
        indices.shuffle(&mut random);
        indices
    }

    /// The samples that one dataset gives to an epoch. The dataset is cycled through in a fixed random
    /// order, and each epoch continues where the epoch before it stopped.
    fn part_of_epoch(&self, share: &DatasetShare, epoch: usize) -> Vec<usize> {
        let mut cycle: Vec<usize> = share.samples.clone().collect();
        cycle.shuffle(&mut ChaCha8Rng::seed_from_u64(self.seed));
        let start = epoch * share.per_epoch;
        (start..start + share.per_epoch).map(|position| cycle[position % cycle.len()]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{DatasetShare, SampleOrder};

    #[test]
    fn each_epoch_has_every_sample_once_and_a_run_can_resume_at_any_position() {
        let shares = [DatasetShare { samples: 0..20, per_epoch: 20 }];
        let mut order = SampleOrder::new(&shares, 3);
        let drawn: Vec<usize> = (0..40).map(|position| order.index_at(position)).collect();

        assert_ne!(drawn[..20], drawn[20..]);
        for epoch in drawn.chunks(20) {
            assert!((0..20).all(|index| epoch.contains(&index)));
        }
        assert_eq!(SampleOrder::new(&shares, 3).index_at(27), drawn[27]);
    }

    #[test]
    fn a_dataset_of_low_weight_spans_several_epochs_and_one_of_high_weight_repeats() {
        let shares = [
            DatasetShare { samples: 0..8, per_epoch: 2 },
            DatasetShare { samples: 8..10, per_epoch: 3 },
        ];
        let mut order = SampleOrder::new(&shares, 0);

        // Four epochs of five samples.
        let mut counts = [0; 10];
        for position in 0..4 * 5 {
            counts[order.index_at(position)] += 1;
        }
        assert_eq!(counts, [1, 1, 1, 1, 1, 1, 1, 1, 6, 6]);
    }
}
