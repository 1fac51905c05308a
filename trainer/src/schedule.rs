//! The learning rate schedule: a linear warm-up, followed by an optional decay.

use std::f64::consts::PI;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    /// The learning rate stays at its peak.
    None,
    /// The learning rate falls to 0 along a straight line.
    Linear,
    /// The learning rate falls to 0 along half a cosine.
    Cosine,
}

/// The learning rate of every step of a stage.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// The peak learning rate.
    pub learning_rate: f64,
    /// The fraction of the steps over which the learning rate rises to its peak.
    pub warmup: f64,
    pub decay: Decay,
    pub steps: u64,
}

impl Schedule {
    /// The learning rate of a step from 1 to `steps`. No step gets a rate of 0, which would waste
    /// the step.
    pub fn at(&self, step: u64) -> f64 {
        let warmup_steps = (self.warmup * self.steps as f64).round() as u64;
        if step <= warmup_steps {
            return self.learning_rate * step as f64 / warmup_steps as f64;
        }

        let progress = (step - warmup_steps - 1) as f64 / (self.steps - warmup_steps) as f64;
        let factor = match self.decay {
            Decay::None => 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        };
        self.learning_rate * factor
    }
}

#[cfg(test)]
mod tests {
    use super::{Decay, Schedule};

    #[test]
    fn the_rate_rises_to_its_peak_and_then_decays() {
        let rates = |decay| {
            let schedule = Schedule { learning_rate: 8.0, warmup: 1.0 / 3.0, decay, steps: 6 };
            (1..=6).map(|step| (schedule.at(step) * 100.0).round() / 100.0).collect::<Vec<_>>()
        };
        assert_eq!(rates(Decay::None), [4.0, 8.0, 8.0, 8.0, 8.0, 8.0]);
        assert_eq!(rates(Decay::Linear), [4.0, 8.0, 8.0, 6.0, 4.0, 2.0]);
        assert_eq!(rates(Decay::Cosine), [4.0, 8.0, 8.0, 6.83, 4.0, 1.17]);
    }
}
