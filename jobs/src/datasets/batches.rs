use std::ops::Range;

use arc_trainer::Sample;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// The samples of one dataset, and how many of them an epoch takes.
#[derive(Clone, Debug)]
pub(crate) struct Share {
    pub(crate) samples: Range<usize>,
    pub(crate) per_epoch: usize,
}

pub(crate) struct Batches<'a> {
    samples: &'a [Sample],
    order: Shuffle<'a>,
    size: u64,
}

impl<'a> Batches<'a> {
    pub(crate) fn new(samples: &'a [Sample], shares: &'a [Share], size: usize, seed: u64) -> Self {
        Self { samples, order: Shuffle::new(shares, seed), size: size as u64 }
    }

    /// Steps count from 1. An epoch's last batch may be short, so that it has each sample once.
    pub(crate) fn at(&mut self, step: u64) -> Vec<Sample> {
        self.places(step).map(|place| self.samples[self.order.at(place)].clone()).collect()
    }

    pub(crate) fn epochs_after(&self, step: u64) -> f64 {
        self.places(step).end as f64 / self.order.epoch_length() as f64
    }

    fn places(&self, step: u64) -> Range<u64> {
        let samples = self.order.epoch_length() as u64;
        let per_epoch = samples.div_ceil(self.size);
        let (start, first) = ((step - 1) / per_epoch * samples, (step - 1) % per_epoch * self.size);
        start + first..start + samples.min(first + self.size)
    }
}

/// An endless series of shuffled epochs. Any place in it follows from the seed alone, so resuming
/// needs no random state.
struct Shuffle<'a> {
    shares: &'a [Share],
    seed: u64,
    epoch: Option<usize>,
    shuffled: Vec<usize>,
}

impl<'a> Shuffle<'a> {
    fn new(shares: &'a [Share], seed: u64) -> Self {
        Self { shares, seed, epoch: None, shuffled: Vec::new() }
    }

    fn epoch_length(&self) -> usize {
        self.shares.iter().map(|share| share.per_epoch).sum()
    }

    fn at(&mut self, place: u64) -> usize {
        let (epoch, within) =
            (place as usize / self.epoch_length(), place as usize % self.epoch_length());
        if self.epoch.replace(epoch) != Some(epoch) {
            self.shuffled = self.shares.iter().flat_map(|share| self.take(share, epoch)).collect();
            let mut random = ChaCha8Rng::seed_from_u64(self.seed);
            random.set_stream(epoch as u64 + 1);
            self.shuffled.shuffle(&mut random);
        }
        self.shuffled[within]
    }

    /// Each epoch continues through its dataset from where the last one stopped.
    fn take(&self, share: &Share, epoch: usize) -> Vec<usize> {
        let mut round: Vec<usize> = share.samples.clone().collect();
        round.shuffle(&mut ChaCha8Rng::seed_from_u64(self.seed));
        (0..share.per_epoch).map(|i| round[(epoch * share.per_epoch + i) % round.len()]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Share, Shuffle};

    #[test]
    fn each_epoch_has_every_item_once_and_any_place_can_be_resumed_at() {
        let shares = [Share { samples: 0..20, per_epoch: 20 }];
        let mut order = Shuffle::new(&shares, 3);
        let drawn: Vec<usize> = (0..40).map(|place| order.at(place)).collect();
        assert_ne!(drawn[..20], drawn[20..]);
        for epoch in drawn.chunks(20) {
            assert!((0..20).all(|item| epoch.contains(&item)));
        }
        assert_eq!(Shuffle::new(&shares, 3).at(27), drawn[27]);
    }

    #[test]
    fn a_light_dataset_is_gone_through_over_several_epochs_and_a_heavy_one_repeats() {
        let shares =
            [Share { samples: 0..8, per_epoch: 2 }, Share { samples: 8..10, per_epoch: 3 }];
        let (mut order, mut counts) = (Shuffle::new(&shares, 0), [0; 10]);
        (0..4 * 5).for_each(|place| counts[order.at(place)] += 1);
        assert_eq!(counts, [1, 1, 1, 1, 1, 1, 1, 1, 6, 6]);
    }
}
