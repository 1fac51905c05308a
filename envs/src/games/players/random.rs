use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::games::players::player::{Plan, Player};
use crate::games::{Action, Observation, PIXELS, Step};

/// Takes each available action alike, and clicks anywhere. It resets only when it must.
pub struct RandomPlayer(ChaCha8Rng);

impl RandomPlayer {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }
}

impl Player for RandomPlayer {
    fn observe(&mut self, _: &Step) -> bool {
        true
    }

    fn plan(&mut self, seen: &Observation) -> Plan {
        let click = Action::click(self.0.random_range(0..PIXELS));
        let legal = Action::KEYS.into_iter().chain([click]).filter(|&action| seen.allows(action));
        Plan::new(vec![legal.choose(&mut self.0).unwrap_or(Action::Reset)], "Try anything.")
    }
}
