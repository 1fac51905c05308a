//! The random baseline.

use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::games::players::player::{PlannedActions, Player};
use crate::games::{Action, Observation, PIXELS, Step};

/// Chooses uniformly among the available actions, and clicks on a uniformly chosen pixel. It resets
/// only when no other action is legal.
pub struct RandomPlayer {
    rng: ChaCha8Rng,
}

impl RandomPlayer {
    pub fn new(seed: u64) -> Self {
        Self { rng: ChaCha8Rng::seed_from_u64(seed) }
    }
}

impl Player for RandomPlayer {
    fn observe(&mut self, _: &Step) -> bool {
        true
    }

    fn plan(&mut self, observation: &Observation) -> PlannedActions {
        let click = Action::click(self.rng.random_range(0..PIXELS));
        let legal =
            Action::KEYS.into_iter().chain([click]).filter(|&action| observation.allows(action));
        let action = legal.choose(&mut self.rng).unwrap_or(Action::Reset);
        PlannedActions::new(vec![action], "Try anything.")
    }
}
