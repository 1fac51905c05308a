//! Skywork-OR1's adaptive entropy bonus: its coefficient grows while the entropy is below a target.

use anyhow::{Context, Result};
use arc_runfolder::TrainerState;
use arc_settings::EntropySettings;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// `rl.entropy.target_share` is relative to the mean entropy of this many first updates.
const FIRST_UPDATES: usize = 5;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct EntropyFloor {
    /// The coefficient that the bonus has whenever the entropy is low.
    coef: f64,
    /// Whether the last update's entropy was at the target or below.
    is_low: bool,
    first_entropies: Vec<f64>,
}

impl EntropyFloor {
    pub(super) fn load(state: &TrainerState) -> Result<Self> {
        let stored = Option::<Self>::deserialize(&state.entropy_floor);
        Ok(stored.context("the checkpoint's entropy floor is damaged")?.unwrap_or_default())
    }

    pub(super) fn store(&self, state: &mut TrainerState) {
        state.entropy_floor = json!(self);
    }

    /// The coefficient of the entropy bonus in the next update.
    pub(super) fn coef(&self) -> f64 {
        if self.is_low { self.coef } else { 0.0 }
    }

    /// Takes in an update's mean entropy. The first entropies are kept even without a target, in case
    /// the run is resumed with a target.
    pub(super) fn observe(&mut self, entropy: f64, settings: &EntropySettings) {
        if self.first_entropies.len() < FIRST_UPDATES {
            self.first_entropies.push(entropy);
        }
        let initial = self.first_entropies.iter().sum::<f64>() / self.first_entropies.len() as f64;
        let target = settings.target.or(settings.target_share.map(|share| share * initial));

        self.is_low = target.is_some_and(|target| entropy <= target);
        let delta = if self.is_low { settings.coef_delta } else { -settings.coef_delta };
        self.coef = (self.coef + delta).clamp(0.0, settings.coef_max);
    }
}
