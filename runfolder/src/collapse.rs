//! What a stage does once it has lost what it had learnt: it stops, or goes back with a lower rate.

use arc_data::files::failure;
use std::ops::ControlFlow;

use anyhow::Result;
use arc_trainer::{Schedule, Trainer};
use serde_json::{Value, json};

use crate::layout::COLLAPSES;
use crate::metrics::read_lines;
use crate::stage::Stage;

/// The error of a loop that has lost what it had learnt. Hand it to [`Stage::recover`].
#[derive(Debug, thiserror::Error)]
#[error("rl collapsed after step {after}: {evidence}")]
pub struct Collapse {
    after: u64,
    evidence: String,
}

impl Stage<'_> {
    /// For a stage whose episodes now all fail. `None` if none ever succeeded.
    pub fn total_collapse(&self, trainer: &Trainer) -> Option<Collapse> {
        let mut steps = self.metrics.ratings.rewards.iter().filter(|_| trainer.updates() > 0);
        let (after, ..) = *steps.rfind(|(_, reward, _)| self.is_success(*reward))?;
        Some(Collapse { after, evidence: "no episode has succeeded since".to_owned() })
    }

    /// Whether a step with that mean reward has any episode above the lowest reward so far.
    pub fn is_success(&self, reward: f64) -> bool {
        self.metrics.ratings.range.is_above_lowest(reward)
    }

    /// The mean rewards of the last steps in a row that had no mixed group.
    pub fn unmixed_rewards(&self) -> Vec<f64> {
        let unmixed = self.metrics.ratings.rewards.rsplit(|(.., is_mixed)| *is_mixed).next();
        unmixed.into_iter().flatten().map(|(_, reward, _)| *reward).collect()
    }

    /// Fails if SFT's loss has risen and stayed high. The stage is then back at its last sound
    /// checkpoint, and the later ones are set aside.
    pub fn check_divergence(&mut self, trainer: &Trainer) -> Result<()> {
        let is_last_step = self.steps_left().is_empty();
        let found = self.metrics.ratings.divergence();
        let Some(found) = found.filter(|found| found.is_certain(is_last_step)) else {
            return Ok(());
        };
        self.halt(trainer);
        let sound = found.last_sound(&self.checkpoints.steps()).unwrap_or(0);
        self.go_back(sound)?;
        let message = format!(
            "sft diverged at step {}: its loss went from {:.3} to {:.3}",
            found.since, found.before, found.now
        );
        let hint = format!(
            "the stage is back at step {sound}; run it again with a lower `sft.learning_rate`"
        );
        Err(failure(message, hint))
    }

    /// Fails if the steps so far have lost most of the reward.
    pub fn check_collapse(&self) -> Result<(), Collapse> {
        let found = self.metrics.diagnosis.collapse(self.run.config.rl.patience as usize);
        found.map_or(Ok(()), |finding| {
            Err(Collapse { after: finding.since.saturating_sub(1), evidence: finding.evidence })
        })
    }

    /// RL's, with its rate halved for each rollback from the configured one.
    pub fn schedule(&self) -> Result<Schedule> {
        let (mut schedule, rollbacks) = (self.run.config.rl.schedule(), self.rollbacks()?);
        if rollbacks > 0 {
            schedule.learning_rate *= 0.5_f64.powi(rollbacks as i32);
            let rate = schedule.learning_rate;
            self.run.progress.note(format!("rollbacks have lowered the learning rate to {rate:e}"));
        }
        Ok(schedule)
    }

    /// Continues if the stage has gone back to its best checkpoint, from which the trainer must then
    /// be loaded. Else the stage's adapter becomes a healthy one, and this is the error to end with.
    pub fn recover(
        &mut self,
        collapse: &Collapse,
        trainer: &Trainer,
    ) -> Result<ControlFlow<anyhow::Error>> {
        self.halt(trainer);
        let (mut steps, ratings, settings) =
            (self.checkpoints.steps(), &self.metrics.ratings, &self.run.config.rl);
        // If few checkpoints are left, even the best of them may have collapsed.
        steps.retain(|step| *step <= collapse.after);
        let back_to =
            (self.rollbacks()? < settings.rollbacks).then(|| ratings.best(&steps).unwrap_or(0));
        let line = json!({
            "after_step": collapse.after,
            "evidence": collapse.evidence,
            "learning_rate": settings.learning_rate,
            "back_to": back_to,
        });
        let path = self.checkpoints.folder().join(COLLAPSES);
        if back_to.is_some() || read_lines(&path)?.last() != Some(&line) {
            self.run.open_log(&path)?.append(&line)?;
        }
        if let Some(step) = back_to {
            self.run.progress.warn(format!("{collapse}; going back to step {step}"));
            return self.go_back(step).map(ControlFlow::Continue);
        }
        let best = ratings.best_held_out(&steps).filter(|step| *step > 0);
        let way_back = match best.or_else(|| Some(ratings.best_and_healthy(&steps)?[1])) {
            Some(step) => {
                self.checkpoints.publish(step)?;
                format!("rl/adapter is now that of step {step}. Go back there with `arc-train rl --from-step {step}`")
            }
            None => "no checkpoint is known to be healthy. Start again with `arc-train rl --from-step 0`".to_owned(),
        };
        Ok(ControlFlow::Break(failure(
            collapse.to_string(),
            format!(
                "{way_back}, with a lower `rl.learning_rate`; `rl.rollbacks` does that \
             by itself. If the tasks are only hard, raise `rl.patience`"
            ),
        )))
    }

    fn rollbacks(&self) -> Result<usize> {
        let rate = Some(self.run.config.rl.learning_rate);
        let counts =
            |line: &&Value| line["back_to"].is_u64() && line["learning_rate"].as_f64() == rate;
        Ok(read_lines(&self.checkpoints.folder().join(COLLAPSES))?.iter().filter(counts).count())
    }
}
