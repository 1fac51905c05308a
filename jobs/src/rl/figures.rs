//! The metrics that the RL loop itself adds to a step's line: the learning rate, where the time went,
//! the sampler's batches, the held-out reward, and how far the updates moved the policy.

use std::time::Instant;

use arc_model::EngineStats;
use serde_json::{Value, json};

pub(super) struct Figures {
    /// A JSON object.
    values: Value,
    lap_start: Instant,
}

impl Figures {
    pub(super) fn new(learning_rate: f64) -> Self {
        Self { values: json!({"learning_rate": learning_rate}), lap_start: Instant::now() }
    }

    /// Adds the seconds since the last lap to the total under `key`, and returns those seconds.
    pub(super) fn lap(&mut self, key: &str) -> f64 {
        let lap_start = std::mem::replace(&mut self.lap_start, Instant::now());
        let seconds = lap_start.elapsed().as_secs_f64();
        let so_far = self.values[key].as_f64().unwrap_or(0.0);
        self.values[key] = (so_far + seconds).into();
        seconds
    }

    /// Records how full the built-in sampler's batches were, and what a full cache has cost it.
    pub(super) fn sampler(&mut self, stats: Option<EngineStats>) {
        if let Some(stats) = stats.filter(|stats| stats.steps > 0) {
            self.values["sampler_batch"] = (stats.episode_steps as f64 / stats.steps as f64).into();
            self.values["evicted_tokens"] = stats.evicted_tokens.into();
        }
    }

    /// Records a held-out reward under `key`, and counts the lap as time for validation.
    pub(super) fn held_out(&mut self, key: &str, reward: Option<f64>) {
        if let Some(reward) = reward {
            self.values[key] = reward.into();
            self.lap("validation_seconds");
        }
    }

    /// Records the KL divergence across the step's updates, and counts the lap as time for updates.
    pub(super) fn update_kl(&mut self, kl: Option<f64>) {
        if let Some(kl) = kl {
            self.values["update_kl"] = kl.into();
            self.lap("update_seconds");
        }
    }
}

impl From<Figures> for Value {
    fn from(figures: Figures) -> Self {
        figures.values
    }
}
