use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// An endless series of shuffled passes over `count` items. Any place in it follows from the
/// seed alone, so resuming needs no random state.
pub(crate) struct Order {
    seed: u64,
    epoch: Option<u64>,
    shuffled: Vec<usize>,
}

impl Order {
    pub(crate) fn new(count: usize, seed: u64) -> Self {
        Self { seed, epoch: None, shuffled: vec![0; count] }
    }

    pub(crate) fn at(&mut self, place: u64) -> usize {
        let count = self.shuffled.len() as u64;
        if self.epoch.replace(place / count) != Some(place / count) {
            let mut random = ChaCha8Rng::seed_from_u64(self.seed);
            random.set_stream(place / count);
            self.shuffled = (0..self.shuffled.len()).collect();
            self.shuffled.shuffle(&mut random);
        }
        self.shuffled[(place % count) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::Order;

    #[test]
    fn each_epoch_has_every_item_once_and_any_place_can_be_resumed_at() {
        let mut order = Order::new(20, 3);
        let drawn: Vec<usize> = (0..40).map(|place| order.at(place)).collect();
        assert_ne!(drawn[..20], drawn[20..]);
        for epoch in drawn.chunks(20) {
            assert!((0..20).all(|item| epoch.contains(&item)));
        }
        assert_eq!(Order::new(20, 3).at(27), drawn[27]);
    }
}
