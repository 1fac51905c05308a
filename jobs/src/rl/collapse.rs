//! What RL does once it has lost what it had learnt: it rolls back with half the learning rate, or stops.

use anyhow::Result;
use arc_data::files::failure;
use arc_runfolder::{Collapse, CollapseRecord, Progress, Stage};
use arc_settings::RlSettings;
use arc_trainer::{Schedule, Trainer};

/// The collapse of a stage in which every episode now fails. `None` if it never learnt anything, or
/// no episode ever succeeded.
pub(super) fn total_collapse(stage: &Stage, trainer: &Trainer) -> Option<Collapse> {
    if trainer.updates() == 0 {
        return None;
    }
    let last_success = stage.step_rewards().iter().rfind(|step| stage.is_success(step.reward))?;
    let evidence = "no episode has succeeded since".to_owned();
    Some(Collapse { after_step: last_success.step, evidence })
}

/// The config's schedule, with its learning rate halved for each rollback so far.
pub(super) fn schedule_after_rollbacks(
    settings: &RlSettings,
    stage: &Stage,
    progress: &Progress,
) -> Result<Schedule> {
    let mut schedule = settings.schedule();
    let rollbacks = count_rollbacks(settings, &stage.recorded_collapses()?);
    if rollbacks > 0 {
        schedule.learning_rate *= 0.5_f64.powi(rollbacks as i32);
        let rate = schedule.learning_rate;
        progress.note(format!("rollbacks have lowered the learning rate to {rate:e}"));
    }
    Ok(schedule)
}

/// Takes the stage back to its best checkpoint, from which the trainer must then be loaded.
///
/// Once `rl.rollbacks` is used up, this fails instead, and leaves a healthy adapter as the stage's.
pub(super) fn roll_back(
    collapse: Collapse,
    settings: &RlSettings,
    stage: &mut Stage,
    trainer: &Trainer,
    progress: &Progress,
) -> Result<()> {
    stage.halt(trainer);
    let Collapse { after_step, evidence } = collapse;
    let finding = format!("rl collapsed after step {after_step}: {evidence}");

    // If few checkpoints are left, even the best of them may be from after the collapse.
    let mut candidates = stage.checkpoint_steps();
    candidates.retain(|step| *step <= after_step);
    let recorded = stage.recorded_collapses()?;
    let may_roll_back = count_rollbacks(settings, &recorded) < settings.rollbacks;
    let back_to = may_roll_back.then(|| stage.best_of(&candidates).unwrap_or(0));

    // A stage that has stopped finds the same collapse each time that it is run again.
    let record =
        CollapseRecord { after_step, evidence, learning_rate: settings.learning_rate, back_to };
    if back_to.is_some() || recorded.last() != Some(&record) {
        stage.record_collapse(&record)?;
    }
    if let Some(step) = back_to {
        progress.warn(format!("{finding}; going back to step {step}"));
        return stage.go_back(step);
    }

    let way_back = match stage.healthy_of(&candidates) {
        Some(step) => {
            stage.publish_step(step)?;
            format!(
                "rl/adapter is now that of step {step}. Go back there with \
                 `arc-train rl --from-step {step}`"
            )
        }
        None => {
            "no checkpoint is known to be healthy. Start again with `arc-train rl --from-step 0`"
                .to_owned()
        }
    };
    let hint = format!(
        "{way_back}, with a lower `rl.learning_rate`; `rl.rollbacks` does that by itself. If the \
         tasks are only hard, raise `rl.patience`, or set `rl.distill` or `rl.hints`"
    );
    Err(failure(finding, hint))
}

/// Only rollbacks from the present `rl.learning_rate` count, so that a new rate starts afresh.
fn count_rollbacks(settings: &RlSettings, recorded: &[CollapseRecord]) -> usize {
    let counts = |record: &&CollapseRecord| {
        record.back_to.is_some() && record.learning_rate == settings.learning_rate
    };
    recorded.iter().filter(counts).count()
}
