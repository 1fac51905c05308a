//! Estimates how long each stage takes. Every estimate comes with the assumptions that it rests on.

use arc_rollout::servers::TeacherApi;
use arc_settings::Purpose;
use serde::Serialize;

use super::costs::{DeviceSpeed, SamplingCosts, TrainingCosts};
use super::placement::Placement;
use super::rl_setup::RlSetup;
use super::sampling_time::{SamplingTime, time_of_batch};
use super::sft_time::sft_step_time;
use super::workload::PlannedWork;
use crate::hardware::Hardware;
use crate::hardware::largest_pass::SampleSize;

/// The speed at which a teacher is taken to write each reply.
const TEACHER_TOKENS_PER_SECOND: f64 = 50.0;

#[derive(Clone, Debug, Serialize)]
pub struct StageHours {
    pub stage: &'static str,
    /// `None` if the stage runs no model, or has nothing to work on.
    pub hours: Option<f64>,
    /// The assumptions behind `hours`, or the reason why there is no estimate.
    pub assumes: String,
    /// The share of the time of all GPUs in which they have no work.
    pub idle_share: Option<f64>,
    /// The time of RL's checks on its held-out tasks, which comes on top of `hours`.
    pub held_out_hours: Option<f64>,
    /// The time of the evaluations of `eval_every`, which comes on top of `hours`.
    pub eval_hours: Option<f64>,
    /// Changes that would make the stage quicker.
    pub advice: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Estimator<'a> {
    pub(super) hardware: Hardware<'a>,
    pub(super) gpus: Placement,
    pub(super) speed: DeviceSpeed,
    pub(super) work: &'a PlannedWork,
}

impl<'a> Estimator<'a> {
    pub(super) fn distill(&self) -> StageHours {
        let config = self.hardware.config;
        let tasks = &self.work.distill;
        if tasks.plan.tasks == 0 {
            return StageHours::without_work("distill");
        }
        if config.teacher.api == TeacherApi::Search {
            return StageHours::unknown("distill", "the search teacher runs no model");
        }
        if config.teacher.api == TeacherApi::Local {
            let reason =
                "the local teacher is not planned: plan with it as `model.name`, and see `eval`";
            return StageHours::unknown("distill", reason);
        }

        let episodes = tasks.plan.playable as f64 * config.distill.attempts as f64;
        let at_once = config.teacher.concurrency;
        let episode_seconds = tasks.episodes.mean_written() as f64 / TEACHER_TOKENS_PER_SECOND;
        let seconds = (episodes / at_once as f64).ceil() * episode_seconds;

        let assumes = format!(
            "all {episodes} attempts, {}, {at_once} at once at {TEACHER_TOKENS_PER_SECOND} \
             tokens/s each",
            tasks.episodes
        );
        StageHours::of_seconds("distill", seconds, assumes)
    }

    /// With no samples yet, the teacher is taken to solve every task of `distill`.
    pub(super) fn sft(&self) -> StageHours {
        let config = self.hardware.config;
        let PlannedWork { distill, traces, sample_count, .. } = self.work;
        let has_traces = *sample_count > 0;
        let expected_count = distill.plan.playable * config.distill.traces_per_task;
        let count = if has_traces { *sample_count } else { expected_count };
        if count == 0 {
            return StageHours::without_work("sft");
        }

        let mut traces = traces.clone();
        if !has_traces {
            for group in distill.episodes.sample(1) {
                let targets = group.written[0];
                traces.push(SampleSize { tokens: group.prompt + targets, targets });
            }
        }
        let trace_tokens = traces.iter().map(|trace| trace.tokens).sum::<usize>() / traces.len();

        let ranks = self.gpus.sft;
        let steps = config.sft.schedule(count).steps;
        let batch_size = count.div_ceil(count.div_ceil(config.sft.batch_size));
        let costs = TrainingCosts::new(self.hardware, self.speed);
        let step = sft_step_time(&config.sft, &traces, batch_size, ranks, &costs);

        let condition = if has_traces { "" } else { " if the teacher solves every task" };
        let assumes = format!(
            "{steps} steps of {batch_size} traces of {trace_tokens} tokens{condition}, on {}",
            devices(ranks),
        );
        let sampling = SamplingCosts::built_in(self.hardware, self.speed, Purpose::Rl);
        StageHours {
            idle_share: Some(self.idle_share_of_all(ranks, step.idle_share)),
            eval_hours: self.evaluation_hours(config.sft.eval_every, steps, ranks, &sampling),
            ..StageHours::of_seconds("sft", steps as f64 * step.seconds, assumes)
        }
    }

    pub(super) fn rl_setup(&self) -> RlSetup<'a> {
        RlSetup::new(self.hardware, self.gpus, self.speed, &self.work.rl.episodes)
    }

    pub(super) fn rl(&self) -> StageHours {
        let config = self.hardware.config;
        if self.work.rl.plan.tasks == 0 {
            return StageHours::without_work("rl");
        }
        let setup = self.rl_setup();
        let step = setup.step_time();

        let assumes = format!(
            "{} steps of {:.0} episodes, {}, {}: {:.0} s to sample on {}, \
             {:.0} s to update on {}",
            config.rl.steps,
            step.episodes,
            setup.episodes,
            setup.describe_groups(),
            step.sampling_seconds,
            devices(setup.samplers * setup.gpus_each()),
            step.update_seconds,
            devices(setup.trainers),
        );
        let RlSetup { samplers, trainers, ref sampling, .. } = setup;
        let eval_hours = if config.samples_on_servers(Purpose::Eval) {
            self.evaluation_hours(config.rl.eval_every, config.rl.steps, samplers, sampling)
        } else {
            let built_in = SamplingCosts::built_in(self.hardware, self.speed, Purpose::Rl);
            self.evaluation_hours(config.rl.eval_every, config.rl.steps, trainers, &built_in)
        };
        StageHours {
            idle_share: Some(step.idle_share),
            held_out_hours: self.held_out_hours(&setup),
            eval_hours,
            ..StageHours::of_seconds("rl", config.rl.steps as f64 * step.seconds, assumes)
        }
    }

    fn held_out_hours(&self, setup: &RlSetup) -> Option<f64> {
        let rl = &setup.config.rl;
        let tasks = Some(self.work.held_out_tasks).filter(|&tasks| tasks > 0)?;
        let checks = (0..=rl.steps).filter(|&step| setup.checks_after(step)).count();
        let groups = setup.episodes.sample(rl.validation_samples);
        let check = time_of_batch(&groups, tasks, setup.samplers, &setup.sampling);
        Some(checks as f64 * check.seconds / 3600.0)
    }

    /// The time of a stage's evaluations, if it has any.
    fn evaluation_hours(
        &self,
        every: Option<u64>,
        steps: u64,
        samplers: usize,
        costs: &SamplingCosts,
    ) -> Option<f64> {
        let evaluations = steps.div_ceil(every?);
        Some(evaluations as f64 * self.evaluation(samplers, costs).seconds / 3600.0)
    }

    pub(super) fn eval(&self) -> StageHours {
        let config = self.hardware.config;
        if self.work.eval.plan.tasks == 0 {
            return StageHours::without_work("eval");
        }
        let (gpus, time) = if config.samples_on_servers(Purpose::Eval) {
            let gpus = if config.left_to_plan.training_gpus && config.servers.urls.is_empty() {
                self.gpus.all
            } else {
                self.gpus.servers
            };
            let servers = (gpus / config.servers.gpus_each).max(1);
            (gpus, self.evaluation(servers, &SamplingCosts::server(self.hardware, self.speed)))
        } else {
            let costs = SamplingCosts::built_in(self.hardware, self.speed, Purpose::Eval);
            (self.gpus.eval, self.evaluation(self.gpus.eval, &costs))
        };

        let episodes = self.evaluated_groups() * config.eval.samples;
        let assumes = format!(
            "one checkpoint, {episodes} episodes, {}, on {}",
            self.work.eval.episodes,
            devices(gpus)
        );
        StageHours {
            idle_share: Some(self.idle_share_of_all(gpus, time.idle_share)),
            ..StageHours::of_seconds("eval", time.seconds, assumes)
        }
    }

    /// The time of one checkpoint's evaluation.
    fn evaluation(&self, samplers: usize, costs: &SamplingCosts) -> SamplingTime {
        let groups = self.work.eval.episodes.sample(self.hardware.config.eval.samples);
        time_of_batch(&groups, self.evaluated_groups(), samplers, costs)
    }

    /// Each task is played as it is, augmented, under each further cap, and without personas.
    fn evaluated_groups(&self) -> usize {
        let config = self.hardware.config;
        let copies = 1
            + usize::from(config.eval.augment)
            + config.eval.call_caps.len()
            + usize::from(!config.harness.personas.is_empty());
        self.work.eval.plan.playable * copies
    }

    /// The idle share of all GPUs, if `gpus` of them are used and have `idle_share`.
    fn idle_share_of_all(&self, gpus: usize, idle_share: f64) -> f64 {
        1.0 - (1.0 - idle_share) * gpus as f64 / self.gpus.all.max(gpus) as f64
    }
}

impl StageHours {
    fn unknown(stage: &'static str, reason: &str) -> Self {
        Self {
            stage,
            hours: None,
            assumes: reason.to_owned(),
            idle_share: None,
            held_out_hours: None,
            eval_hours: None,
            advice: Vec::new(),
        }
    }

    fn without_work(stage: &'static str) -> Self {
        Self::unknown(stage, "the config gives it nothing to work on")
    }

    fn of_seconds(stage: &'static str, seconds: f64, assumes: String) -> Self {
        Self { hours: Some(seconds / 3600.0), ..Self::unknown(stage, &assumes) }
    }
}

fn devices(count: usize) -> String {
    let noun = if count == 1 { "device" } else { "devices" };
    format!("{count} {noun}")
}
