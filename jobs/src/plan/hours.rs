//! Estimates how long each stage takes, from FLOPs and memory traffic. Every estimate comes with the
//! assumptions that it rests on.

use std::fmt;

use arc_model::{Flops, Footprint, Workload};
use arc_rollout::servers::{ServerApi, TeacherApi};
use arc_settings::Purpose;
use arc_trainer::Sample;
use serde::Serialize;

use super::placement::Placement;
use crate::curation::Spread;
use crate::hardware::Hardware;
use crate::hardware::largest_pass::SampleSize;

/// The share of the peak FLOP/s and of the peak bandwidth that real work is taken to reach.
const EFFICIENCY: f64 = 0.5;
/// The share of RL's groups that are taken to have mixed rewards. Only those groups are trained on.
const MIXED_SHARE: f64 = 0.5;
/// The speed at which a teacher is taken to write each reply.
const TEACHER_TOKENS_PER_SECOND: f64 = 50.0;
/// At most this many of SFT's samples, evenly spaced, stand for all.
const MAX_TRACES_MEASURED: usize = 256;

/// The tasks of one stage.
#[derive(Clone, Debug, Serialize)]
pub struct TaskPlan {
    /// `distill`, `rl` or `eval`.
    pub stage: &'static str,
    pub tasks: usize,
    /// The number of tasks whose prompt leaves room for an answer.
    pub playable: usize,
    pub prompt_tokens: Spread,
}

#[derive(Clone, Debug, Serialize)]
pub struct TimePlan {
    /// One device's FLOP/s.
    pub peak_flops: f64,
    /// One device's memory bandwidth, in bytes per second.
    pub bandwidth: f64,
    /// Where those two figures come from, and the assumptions that hold for every stage.
    pub assumes: String,
    /// `distill`, `sft`, `rl` and `eval`.
    pub stages: Vec<StageHours>,
}

#[derive(Clone, Debug, Serialize)]
pub struct StageHours {
    pub stage: &'static str,
    /// `None` if the stage runs no model, or has nothing to work on.
    pub hours: Option<f64>,
    /// The assumptions behind `hours`, or the reason why there is no estimate.
    pub assumes: String,
}

/// The tokens of a typical episode of a stage.
#[derive(Clone, Copy)]
struct TypicalEpisode {
    prompt: usize,
    sampled: usize,
}

/// The peak speeds of one device.
struct DeviceSpeed {
    flops: f64,
    bandwidth: f64,
    /// [`TimePlan::assumes`].
    description: String,
}

struct Estimator<'a> {
    hardware: Hardware<'a>,
    gpus: Placement,
    flops: Flops,
    speed: &'a DeviceSpeed,
    /// The sizes of some of SFT's samples. Empty while there are no traces.
    traces: Vec<SampleSize>,
}

impl Hardware<'_> {
    /// `tasks` has the tasks of `distill`, `rl` and `eval`, in that order. `samples` are SFT's.
    pub(super) fn plan_time(&self, tasks: &[TaskPlan], samples: &[Sample]) -> TimePlan {
        let speed = self.device_speed();
        let measured = samples.iter().step_by(1 + samples.len() / MAX_TRACES_MEASURED);
        let estimator = Estimator {
            hardware: *self,
            gpus: self.placement(),
            flops: Flops::new(self.shape, Some(self.config.lora.size())),
            speed: &speed,
            traces: measured.map(SampleSize::of).collect(),
        };

        let distill = &tasks[0];
        let rl = &tasks[1];
        let eval = &tasks[2];
        let stages = vec![
            estimator.distill(distill).unless_idle(distill.tasks),
            estimator.sft(distill, samples.len()).unless_idle(distill.tasks + samples.len()),
            estimator.rl(rl).unless_idle(rl.tasks),
            estimator.eval(eval).unless_idle(eval.tasks),
        ];
        let DeviceSpeed { flops, bandwidth, description } = speed;
        TimePlan { peak_flops: flops, bandwidth, assumes: description, stages }
    }

    /// The speeds of the card that is planned for, or else those measured on this machine.
    /// `devices.peak_tflops` overrides the FLOP/s of either.
    fn device_speed(&self) -> DeviceSpeed {
        let card = self.machine.imagined;
        let is_configured = self.config.devices.peak_tflops.is_some();
        let bandwidth = match card {
            Some(card) => card.bandwidth,
            None => arc_ops::measure_bandwidth(self.runtime().options().1),
        };
        let flops = match card {
            Some(card) if !is_configured => card.flops,
            _ => self.peak_flops(),
        };

        let origin = match card {
            Some(card) => format!("as an {} has", card.name),
            None => "as measured here".to_owned(),
        };
        let flops_origin = if is_configured { "as configured" } else { &origin };
        let percent = 100.0 * EFFICIENCY;
        let tflops = (flops / 1e9).round() / 1e3;
        let gigabytes = bandwidth / 1e9;
        let description = format!(
            "{percent:.0}% of {tflops} TFLOP/s {flops_origin}, and of {gigabytes:.0} GB/s {origin}; \
             tools take no time"
        );
        DeviceSpeed { flops, bandwidth, description }
    }
}

impl Estimator<'_> {
    fn distill(&self, tasks: &TaskPlan) -> StageHours {
        let config = self.hardware.config;
        if config.teacher.api == TeacherApi::Search {
            let assumes = "the search teacher runs no model".to_owned();
            return StageHours { stage: "distill", hours: None, assumes };
        }

        let episode = self.typical_episode(tasks);
        let episodes = tasks.playable as f64 * config.distill.attempts as f64;
        let at_once = config.teacher.concurrency;
        let episode_seconds = episode.sampled as f64 / TEACHER_TOKENS_PER_SECOND;
        let seconds = (episodes / at_once as f64).ceil() * episode_seconds;

        let assumes = format!(
            "all {episodes} attempts, {episode}, {at_once} at once at {TEACHER_TOKENS_PER_SECOND} \
             tokens/s each"
        );
        StageHours::of_seconds("distill", seconds, assumes)
    }

    /// With no samples yet, the teacher is taken to solve every task of `distill`.
    fn sft(&self, distill: &TaskPlan, sample_count: usize) -> StageHours {
        let config = self.hardware.config;
        let has_traces = sample_count > 0;
        let TypicalEpisode { prompt, sampled } = self.typical_episode(distill);
        let expected_trace = [SampleSize { tokens: prompt + sampled, targets: sampled }];
        let expected_count = distill.playable * config.distill.traces_per_task;
        let traces = if has_traces { &self.traces[..] } else { &expected_trace };
        let count = if has_traces { sample_count } else { expected_count };

        let seconds_for =
            |trace: &SampleSize| self.training_seconds(0, trace.tokens, trace.targets, 1);
        let trace_seconds = mean(traces.iter().map(seconds_for));
        let trace_tokens = mean(traces.iter().map(|trace| trace.tokens as f64));

        let ranks = self.gpus.sft;
        let steps = config.sft.schedule(count).steps;
        let steps_per_epoch = count.div_ceil(config.sft.batch_size).max(1);
        let batch_size = count as f64 / steps_per_epoch as f64;
        let traces_per_rank = (batch_size / ranks as f64).max(1.0);
        let seconds = steps as f64 * traces_per_rank * trace_seconds;

        let condition = if has_traces { "" } else { " if the teacher solves every task" };
        let assumes = format!(
            "{steps} steps of {batch_size:.0} traces of {trace_tokens:.0} tokens{condition}, on {}",
            devices(ranks),
        );
        StageHours::of_seconds("sft", seconds, assumes)
    }

    fn rl(&self, tasks: &TaskPlan) -> StageHours {
        let rl = &self.hardware.config.rl;
        let servers = &self.hardware.config.servers;
        let ranks = self.gpus.rl;
        let episode = self.typical_episode(tasks);

        // Dynamic sampling draws further groups until enough are mixed, up to `rl.refills` times.
        let trained_groups = rl.groups as f64 * (MIXED_SHARE * (rl.refills + 1) as f64).min(1.0);
        let rollouts = (trained_groups / MIXED_SHARE * rl.group_size as f64).round();

        let TypicalEpisode { prompt, sampled } = episode;
        let group_seconds = self.training_seconds(prompt, sampled, sampled, rl.group_size);
        let update_seconds = trained_groups * group_seconds / ranks as f64;

        let has_servers = servers.api != ServerApi::None;
        let samplers = if has_servers { self.server_count() } else { ranks };
        let capacity = if has_servers {
            servers.episodes_each
        } else {
            self.hardware.episodes_at_once(Purpose::Rl, episode.cached_tokens(rl.group_size))
        };
        let at_once = capacity.min((rl.groups * rl.group_size).div_ceil(samplers));
        let sampling_seconds =
            self.sampling_seconds(episode, rollouts / samplers as f64, at_once, rl.group_size);

        // Servers that may be stale go on sampling during the update.
        let step_seconds = if has_servers && servers.staleness > 0 {
            sampling_seconds.max(update_seconds)
        } else {
            sampling_seconds + update_seconds
        };

        let assumes = format!(
            "{} steps of {rollouts} episodes, {episode}, {:.0}% of groups mixed: \
             {sampling_seconds:.0} s to sample on {}, {update_seconds:.0} s to update on {}",
            rl.steps,
            100.0 * MIXED_SHARE,
            devices(samplers),
            devices(ranks),
        );
        StageHours::of_seconds("rl", rl.steps as f64 * step_seconds, assumes)
    }

    /// The inference servers that the config names, or else those that RL starts.
    fn server_count(&self) -> usize {
        let servers = &self.hardware.config.servers;
        if servers.urls.is_empty() {
            (self.gpus.servers / servers.gpus_each).max(1)
        } else {
            servers.urls.len()
        }
    }

    fn eval(&self, tasks: &TaskPlan) -> StageHours {
        let config = self.hardware.config;
        let samples = config.eval.samples;
        let ranks = self.gpus.eval;
        let episode = self.typical_episode(tasks);

        // Each task is played as it is, augmented, under each further cap, and without personas.
        let copies = 1
            + usize::from(config.eval.augment)
            + config.eval.call_caps.len()
            + usize::from(!config.harness.personas.is_empty());
        let episodes = tasks.playable * samples * copies;

        let at_once = self.hardware.episodes_at_once(Purpose::Eval, episode.cached_tokens(samples));
        let episodes_per_rank = episodes as f64 / ranks as f64;
        let seconds = self.sampling_seconds(episode, episodes_per_rank, at_once, samples);

        let assumes =
            format!("one checkpoint, {episodes} episodes, {episode}, on {}", devices(ranks));
        StageHours::of_seconds("eval", seconds, assumes)
    }

    /// The episode has the median prompt of the playable tasks. It writes as much as the mean trace,
    /// or without traces half of what the budget leaves.
    fn typical_episode(&self, tasks: &TaskPlan) -> TypicalEpisode {
        // The playable tasks are the shortest of all tasks.
        let playable_share = tasks.playable as f64 / tasks.tasks.max(1) as f64;
        let prompt = tasks.prompt_tokens.quantile(playable_share / 2.0).unwrap_or(0);

        let room = self.hardware.budget.max_tokens.saturating_sub(prompt);
        let total_targets: usize = self.traces.iter().map(|trace| trace.targets).sum();
        let mean_targets = total_targets.checked_div(self.traces.len());
        TypicalEpisode { prompt, sampled: mean_targets.unwrap_or(room / 2).min(room) }
    }

    /// The time that one device takes to train on `rows` sequences which share `prefix` tokens. Each
    /// sequence has `tokens` of its own, and `targets` of those have a loss. Recomputed activations
    /// are included.
    fn training_seconds(&self, prefix: usize, tokens: usize, targets: usize, rows: usize) -> f64 {
        let hardware = self.hardware;
        // Only the native back end computes a prefix once.
        let (prefix, tokens) =
            if hardware.shape.shares_prefixes() { (prefix, tokens) } else { (0, prefix + tokens) };
        let runtime =
            hardware.runtime().with_memory_budget(hardware.memory_budget(hardware.runtime(), None));
        let footprint = Footprint { config: hardware.shape, runtime };
        let keep = hardware.config.trainer.keep();
        let work = Workload { tokens, targets, longest: prefix + tokens, prefix, keep };
        let plan = footprint.plan(&work, hardware.config.lora.size(), None);

        let flops_of = |earlier, tokens, targets| {
            self.flops.training(earlier, tokens, targets)
                + self.flops.recomputed(plan, earlier, tokens)
        };
        let flops = flops_of(0, prefix, 0) + rows as f64 * flops_of(prefix, tokens, targets);
        flops / (self.speed.flops * EFFICIENCY)
    }

    /// The time that one device takes to sample `episodes` episodes, in batches of `at_once`.
    /// `per_prompt` episodes share each prompt.
    fn sampling_seconds(
        &self,
        episode: TypicalEpisode,
        episodes: f64,
        at_once: usize,
        per_prompt: usize,
    ) -> f64 {
        let TypicalEpisode { prompt, sampled } = episode;
        let footprint = self.hardware.footprint();

        // Each decoding step reads the weights, and the KV cache of every episode in its batch.
        let batches = (episodes / at_once as f64).max(1.0);
        let weight_bytes = batches * footprint.weights() as f64;
        let cache_bytes = episodes * footprint.cache(prompt + sampled / 2) as f64;
        let bytes = sampled as f64 * (weight_bytes + cache_bytes);

        let prefill_flops = self.flops.forward(0, prompt, 0) / per_prompt as f64;
        let decoding_flops = self.flops.forward(prompt, sampled, sampled);
        let flops = episodes * (prefill_flops + decoding_flops);

        (bytes / self.speed.bandwidth + flops / self.speed.flops) / EFFICIENCY
    }
}

impl TypicalEpisode {
    /// One episode's part of the KV cache, if `per_prompt` episodes share their prompt.
    fn cached_tokens(self, per_prompt: usize) -> usize {
        self.prompt / per_prompt + self.sampled
    }
}

impl fmt::Display for TypicalEpisode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "each reading {} tokens and writing {}", self.prompt, self.sampled)
    }
}

impl StageHours {
    fn of_seconds(stage: &'static str, seconds: f64, assumes: String) -> Self {
        Self { stage, hours: Some(seconds / 3600.0), assumes }
    }

    /// Withdraws the estimate if the stage's number of tasks and samples, `inputs`, is 0.
    fn unless_idle(self, inputs: usize) -> Self {
        if inputs > 0 {
            return self;
        }
        Self { hours: None, assumes: "the config gives it nothing to work on".to_owned(), ..self }
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len();
    values.sum::<f64>() / count as f64
}

fn devices(count: usize) -> String {
    let noun = if count == 1 { "device" } else { "devices" };
    format!("{count} {noun}")
}
