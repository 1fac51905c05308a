//! What the estimate and the simulation of RL both start from.

use arc_settings::{Config, Purpose};

use super::costs::{DeviceSpeed, SamplingCosts, TrainingCosts};
use super::episodes::EpisodeModel;
use super::placement::Placement;
use crate::hardware::Hardware;

/// The share of RL's groups that are taken to have mixed rewards. Without a teacher, only those
/// groups are trained on.
const MIXED_SHARE: f64 = 0.5;
/// The length that a turn is taken to have. Each turn but the last calls a tool.
pub(super) const TURN_TOKENS: usize = 2048;

pub(super) struct RlSetup<'a> {
    pub(super) config: &'a Config,
    pub(super) max_tokens: usize,
    pub(super) episodes: &'a EpisodeModel,
    pub(super) training: TrainingCosts<'a>,
    pub(super) sampling: SamplingCosts<'a>,
    pub(super) trainers: usize,
    /// The number of servers, or of ranks if the trainers sample.
    pub(super) samplers: usize,
    /// Whether servers sample. Otherwise the trainers sample and train in turn.
    pub(super) has_servers: bool,
    /// The GPUs of the nodes, and of any servers elsewhere, whether RL uses them or not.
    pub(super) all_gpus: usize,
}

impl<'a> RlSetup<'a> {
    pub(super) fn new(
        hardware: Hardware<'a>,
        gpus: Placement,
        speed: DeviceSpeed,
        episodes: &'a EpisodeModel,
    ) -> Self {
        let config = hardware.config;
        let has_servers = gpus.servers > 0;
        let sampling = if has_servers {
            SamplingCosts::server(hardware, speed)
        } else {
            SamplingCosts::built_in(hardware, speed, Purpose::Rl)
        };
        let servers = (gpus.servers / config.servers.gpus_each).max(1);
        Self {
            config,
            max_tokens: hardware.budget.max_tokens,
            episodes,
            training: TrainingCosts::new(hardware, speed),
            sampling,
            trainers: gpus.rl,
            samplers: if has_servers { servers } else { gpus.rl },
            has_servers,
            all_gpus: gpus.all.max(gpus.rl + gpus.servers),
        }
    }

    /// The share of the groups that are trained on.
    pub(super) fn trained_share(&self) -> f64 {
        if self.config.rl.distill.is_on() { 1.0 } else { MIXED_SHARE }
    }

    /// What the estimate assumes of the groups, as a clause.
    pub(super) fn describe_groups(&self) -> String {
        let distill = &self.config.rl.distill;
        if distill.url.is_some() {
            "all scored by a teacher's server that takes no time".to_owned()
        } else if distill.is_on() {
            "all scored by the teacher".to_owned()
        } else {
            format!("{:.0}% of groups mixed", 100.0 * MIXED_SHARE)
        }
    }

    /// The number of GPUs of each sampler.
    pub(super) fn gpus_each(&self) -> usize {
        if self.has_servers { self.config.servers.gpus_each } else { 1 }
    }

    /// Whether the held-out tasks are played after `step`. They are also played before the first.
    pub(super) fn checks_after(&self, step: u64) -> bool {
        let Config { rl, run, .. } = self.config;
        let intervals = [Some(rl.checkpoint_every), rl.eval_every, run.keep_every];
        step == rl.steps || intervals.into_iter().flatten().any(|every| step.is_multiple_of(every))
    }
}
