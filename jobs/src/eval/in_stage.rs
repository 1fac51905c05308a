//! `sft.eval_every` and `rl.eval_every`: a training stage scores its own checkpoints.
//!
//! Training waits meanwhile, and lends the evaluation its GPUs and its copy of the model, so no GPU
//! has to be set aside. The results are stored exactly as `arc-train eval` stores them.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::Decoder;
use arc_runfolder::Stage;
use arc_settings::{Config, Purpose};

use super::evaluator::{EvalStatus, Evaluator, check_complete};
use super::report::Scores;
use crate::hardware::Hardware;
use crate::inference::{BuiltIn, Inference, check_cache_dtype};
use crate::job::Job;

/// The evaluations of one stage. Without `eval_every` it does nothing.
pub(crate) struct StageEvaluations<'a> {
    job: &'a Job,
    stage: &'static str,
    evaluator: Option<Evaluator<'a>>,
}

/// Refuses an `eval_every` that a stage on this many ranks could not follow.
pub(crate) fn check_stage_evaluations(job: &Job, stage: &str, ranks: usize) -> Result<()> {
    let config = &job.config;
    if eval_every(config, stage).is_none() {
        return Ok(());
    }
    let refuse = |cause: &str, hint: &str| {
        let message = format!("`{stage}.eval_every` cannot be used, as {cause}");
        Err(bad_input(message, format!("{hint}, or run `eval` afterwards")))
    };

    if config.trains_at_test_time() {
        return refuse(
            "test-time training needs a model of its own",
            r#"leave "ttt" out of `eval.strategies`"#,
        );
    }
    if config.samples_on_servers(Purpose::Eval) {
        if stage == "sft" && config.servers.urls.is_empty() {
            return refuse(
                "`eval.sampler` needs servers, and sft starts none",
                "give `servers.urls`",
            );
        }
        return Ok(());
    }
    let may_shard = stage == "sft" || config.samples_on_servers(Purpose::Rl);
    if may_shard && Hardware::of(job).shards(ranks) > 1 {
        let cause = "the model is sharded, and the built-in sampler needs all of it on each rank";
        return refuse(cause, r#"set `eval.sampler` to "servers""#);
    }
    check_cache_dtype(job, Purpose::Eval)
}

fn eval_every(config: &Config, stage: &str) -> Option<u64> {
    if stage == "rl" { config.rl.eval_every } else { config.sft.eval_every }
}

impl<'a> StageEvaluations<'a> {
    /// Loads the evaluation's tasks, so that a mistake in them is reported before any training.
    pub(crate) fn load(job: &'a Job, stage: &'static str) -> Result<Self> {
        check_stage_evaluations(job, stage, job.host.followers.ranks())?;
        let evaluator = eval_every(&job.config, stage).map(|_| Evaluator::new(job));
        Ok(Self { job, stage, evaluator: evaluator.transpose()? })
    }

    /// Has the evaluations sample on the trainer's model, or on the servers that `rl_sampler` uses.
    pub(crate) fn attach(
        &mut self,
        decoder: &Decoder,
        rl_sampler: Option<&dyn Inference<'a>>,
    ) -> Result<()> {
        let Some(evaluator) = &mut self.evaluator else { return Ok(()) };
        evaluator.sampler.student = if self.job.config.samples_on_servers(Purpose::Eval) {
            // Without RL's servers, the evaluator connects to `servers.urls` by itself.
            rl_sampler.and_then(Inference::share_for_evaluation)
        } else {
            Some(Box::new(BuiltIn::beside_trainer(self.job, decoder)?))
        };
        Ok(())
    }

    /// Scores the checkpoint of the stage's last step, if one is due. An evaluation that an earlier
    /// process has begun is finished, and one that is complete plays nothing.
    ///
    /// Missing episodes end the stage, which would otherwise prune the checkpoint before anyone could
    /// play them.
    pub(crate) fn score_if_due(&mut self, stage: &mut Stage) -> Result<()> {
        let Some((evaluator, step)) = self.evaluator.as_mut().zip(stage.step_to_evaluate()) else {
            return Ok(());
        };
        let name = format!("{}/step-{step:06}", self.stage);
        let status = stage.paused(|| evaluator.evaluate(&name));
        if let Some(student) = &mut evaluator.sampler.student
            && status.is_ok()
        {
            student.sleep()?;
        }

        match status? {
            EvalStatus::New(evaluation) | EvalStatus::AlreadyStored(evaluation)
                if !evaluation.complete =>
            {
                return check_complete(&[name]);
            }
            EvalStatus::New(evaluation) => {
                self.job.host.progress.note(format!("{name}: {}", summary(&evaluation.scores)));
            }
            EvalStatus::AlreadyStored(_) | EvalStatus::Busy => {}
        }
        Ok(())
    }
}

fn summary(scores: &Scores) -> String {
    let reward = scores.reward.map(|estimate| estimate.mean);
    let figures = [("score", scores.score), ("pass@1", scores.pass_at_1), ("reward", reward)];
    let known =
        figures.into_iter().filter_map(|(name, value)| Some(format!("{name} {:.3}", value?)));
    known.collect::<Vec<_>>().join(", ")
}
