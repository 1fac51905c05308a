//! Where a step's time goes, and what is measured around its updates.

use std::time::Instant;

use serde_json::{Value, json};

pub(super) struct Figures {
    all: Value,
    since: Instant,
}

impl Figures {
    pub(super) fn new(learning_rate: f64) -> Self {
        Self { all: json!({"learning_rate": learning_rate}), since: Instant::now() }
    }

    /// Adds the seconds since the last lap to that key, and returns them.
    pub(super) fn lap(&mut self, key: &str) -> f64 {
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        self.all[key] = (self.all[key].as_f64().unwrap_or(0.0) + seconds).into();
        seconds
    }

    pub(super) fn held_out(&mut self, key: &str, reward: Option<f64>) {
        self.measured(key, reward, "validation_seconds");
    }

    pub(super) fn update_kl(&mut self, kl: Option<f64>) {
        self.measured("update_kl", kl, "update_seconds");
    }

    fn measured(&mut self, key: &str, value: Option<f64>, lap: &str) {
        if let Some(value) = value {
            self.all[key] = value.into();
            self.lap(lap);
        }
    }
}

impl From<Figures> for Value {
    fn from(figures: Figures) -> Self {
        figures.all
    }
}
