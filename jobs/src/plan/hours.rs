//! How long each stage may take, by arithmetic on stated assumptions.

use arc_model::{Flops, Footprint, Workload};
use arc_rollout::servers::{ServerApi, TeacherApi};
use arc_settings::Purpose;
use arc_trainer::Sample;
use serde::Serialize;

use crate::curation::Spread;
use crate::hardware::Hardware;
use crate::hardware::largest_pass::tokens_and_targets;
use crate::plan::placement::Placement;

/// The share of either peak that real work is taken to reach.
const EFFICIENCY: f64 = 0.5;
/// The share of RL's groups that are taken to have mixed rewards.
const MIXED: f64 = 0.5;
/// What a teacher is taken to write for each request.
const TEACHER_TOKENS_PER_SECOND: f64 = 50.0;
/// So many traces, evenly spaced, stand for all.
const TRACES_COUNTED: usize = 256;

#[derive(Clone, Debug, Serialize)]
pub struct TaskPlan {
    /// `distill`, `rl` or `eval`.
    pub stage: &'static str,
    pub tasks: usize,
    /// How many leave room for an answer.
    pub playable: usize,
    pub prompt_tokens: Spread,
}

#[derive(Clone, Debug, Serialize)]
pub struct TimePlan {
    /// One device's floating-point operations a second.
    pub peak_flops: f64,
    /// The bytes that it reads a second.
    pub bandwidth: f64,
    /// Where those come from, and what holds for every stage.
    pub assumes: String,
    /// `distill`, `sft`, `rl` and `eval`.
    pub stages: Vec<StageHours>,
}

#[derive(Clone, Debug, Serialize)]
pub struct StageHours {
    pub stage: &'static str,
    /// `None` if it runs no model, or has no tasks.
    pub hours: Option<f64>,
    pub assumes: String,
}

/// A typical episode's tokens.
#[derive(Clone, Copy)]
struct Episode {
    prompt: usize,
    sampled: usize,
}

struct Estimator<'a> {
    hardware: Hardware<'a>,
    gpus: Placement,
    flops: Flops,
    peak_flops: f64,
    bandwidth: f64,
    /// The tokens and targets of some of the traces, if there are any yet.
    traces: Vec<(usize, usize)>,
}

impl Hardware<'_> {
    /// `tasks` are those of `distill`, `rl` and `eval`.
    pub(crate) fn plan_time(&self, tasks: &[TaskPlan], samples: &[Sample]) -> TimePlan {
        let configured = self.config.devices.peak_tflops;
        let (peak_flops, bandwidth, origin) = match self.machine.imagined {
            Some(card) => {
                let flops = configured.map_or(card.flops, |_| self.peak_flops());
                (flops, card.bandwidth, format!("as an {} has", card.name))
            }
            None => {
                let bandwidth = arc_ops::measure_bandwidth(self.runtime().options().1);
                (self.peak_flops(), bandwidth, "as measured here".to_owned())
            }
        };
        let assumes = format!(
            "{:.0}% of {} TFLOP/s {}, and of {:.0} GB/s {origin}; tools take no time",
            100.0 * EFFICIENCY,
            (peak_flops / 1e9).round() / 1e3,
            configured.map_or(&origin[..], |_| "as configured"),
            bandwidth / 1e9,
        );
        let counted = samples.iter().step_by(1 + samples.len() / TRACES_COUNTED);
        let traces = counted.map(tokens_and_targets).collect();
        let flops = Flops::new(self.shape, Some(self.config.lora.size()));
        let gpus = self.placement();
        let estimator = Estimator { hardware: *self, gpus, flops, peak_flops, bandwidth, traces };
        let mut stages = vec![
            estimator.distill(&tasks[0]),
            estimator.sft(&tasks[0], samples.len()),
            estimator.rl(&tasks[1]),
            estimator.eval(&tasks[2]),
        ];
        let counts =
            [tasks[0].tasks, tasks[0].tasks + samples.len(), tasks[1].tasks, tasks[2].tasks];
        for (stage, _) in stages.iter_mut().zip(counts).filter(|(_, count)| *count == 0) {
            (stage.hours, stage.assumes) =
                (None, "the config gives it nothing to work on".to_owned());
        }
        TimePlan { peak_flops, bandwidth, assumes, stages }
    }
}

impl Estimator<'_> {
    fn distill(&self, tasks: &TaskPlan) -> StageHours {
        let config = self.hardware.config;
        if config.teacher.api == TeacherApi::Search {
            let assumes = "the search teacher runs no model".to_owned();
            return StageHours { stage: "distill", hours: None, assumes };
        }
        let (episode, at_once) = (self.episode(tasks), config.teacher.concurrency);
        let episodes = tasks.playable as f64 * config.distill.attempts as f64;
        let each = episode.sampled as f64 / TEACHER_TOKENS_PER_SECOND;
        let assumes = format!(
            "all {episodes} attempts, {episode}, {at_once} at once at {TEACHER_TOKENS_PER_SECOND} tokens/s each"
        );
        hours("distill", (episodes / at_once as f64).ceil() * each, assumes)
    }

    fn sft(&self, distilled: &TaskPlan, samples: usize) -> StageHours {
        let (config, Episode { prompt, sampled }) = (self.hardware.config, self.episode(distilled));
        let (count, traces) = match samples {
            0 => (
                distilled.playable * config.distill.traces_per_task,
                &vec![(prompt + sampled, sampled)],
            ),
            _ => (samples, &self.traces),
        };
        let (steps, ranks) = (config.sft.schedule(count).steps, self.gpus.sft);
        let mean = |of: &dyn Fn(&(usize, usize)) -> f64| {
            traces.iter().map(of).sum::<f64>() / traces.len() as f64
        };
        let each = mean(&|&(tokens, targets)| self.training_seconds(0, tokens, targets, 1));
        let batch = count as f64 / count.div_ceil(config.sft.batch_size).max(1) as f64;
        let assumes = format!(
            "{steps} steps of {batch:.0} traces of {:.0} tokens{}, on {}",
            mean(&|trace| trace.0 as f64),
            if samples == 0 { " if the teacher solves every task" } else { "" },
            devices(ranks),
        );
        hours("sft", steps as f64 * (batch / ranks as f64).max(1.0) * each, assumes)
    }

    fn rl(&self, tasks: &TaskPlan) -> StageHours {
        let (config, episode) = (self.hardware.config, self.episode(tasks));
        let (rl, servers, ranks) = (&config.rl, &config.servers, self.gpus.rl);
        let trained = rl.groups as f64 * (MIXED * (rl.refills + 1) as f64).min(1.0);
        let played = (trained / MIXED * rl.group_size as f64).round();
        let Episode { prompt, sampled } = episode;
        let update =
            trained * self.training_seconds(prompt, sampled, sampled, rl.group_size) / ranks as f64;
        let has_servers = servers.api != ServerApi::None;
        let (samplers, at_once) = if has_servers {
            let launched = self.gpus.servers / servers.gpus_each;
            let count = if servers.urls.is_empty() { launched.max(1) } else { servers.urls.len() };
            (count, servers.episodes_each)
        } else {
            let own_tokens = episode.prompt / rl.group_size + episode.sampled;
            (ranks, self.hardware.episodes_at_once(Purpose::Rl, own_tokens))
        };
        let at_once = at_once.min((rl.groups * rl.group_size).div_ceil(samplers));
        let sampling =
            self.sampling_seconds(episode, played / samplers as f64, at_once, rl.group_size);
        let step = if has_servers && servers.staleness > 0 {
            sampling.max(update)
        } else {
            sampling + update
        };
        let assumes = format!(
            "{} steps of {played} episodes, {episode}, {:.0}% of groups mixed: {sampling:.0} s to sample on {}, {update:.0} s to update on {}",
            rl.steps,
            100.0 * MIXED,
            devices(samplers),
            devices(ranks),
        );
        hours("rl", rl.steps as f64 * step, assumes)
    }

    fn eval(&self, tasks: &TaskPlan) -> StageHours {
        let (config, episode) = (self.hardware.config, self.episode(tasks));
        let copies = 1
            + usize::from(config.eval.augment)
            + config.eval.call_caps.len()
            + usize::from(!config.harness.personas.is_empty());
        let (episodes, ranks) = (tasks.playable * config.eval.samples * copies, self.gpus.eval);
        let own_tokens = episode.prompt / config.eval.samples + episode.sampled;
        let at_once = self.hardware.episodes_at_once(Purpose::Eval, own_tokens);
        let each = episodes as f64 / ranks as f64;
        let seconds = self.sampling_seconds(episode, each, at_once, config.eval.samples);
        let assumes =
            format!("one checkpoint, {episodes} episodes, {episode}, on {}", devices(ranks));
        hours("eval", seconds, assumes)
    }

    /// It writes as much as a trace does, or else half of what the budget leaves.
    fn episode(&self, tasks: &TaskPlan) -> Episode {
        // The median of the playable tasks, which are the shortest.
        let middle = tasks.playable as f64 / tasks.tasks.max(1) as f64 / 2.0;
        let prompt = tasks.prompt_tokens.quantile(middle).unwrap_or(0);
        let room = self.hardware.budget.max_tokens.saturating_sub(prompt);
        let as_traces =
            self.traces.iter().map(|trace| trace.1).sum::<usize>().checked_div(self.traces.len());
        Episode { prompt, sampled: as_traces.unwrap_or(room / 2).min(room) }
    }

    /// For so many rows after one prefix, with what the memory plan recomputes.
    fn training_seconds(&self, prefix: usize, tokens: usize, targets: usize, rows: usize) -> f64 {
        let (hardware, flops) = (self.hardware, self.flops);
        // Only the native back end computes a prefix once.
        let (prefix, tokens) =
            if hardware.shape.is_native() { (prefix, tokens) } else { (0, prefix + tokens) };
        let runtime =
            hardware.runtime().with_memory_budget(hardware.memory_budget(hardware.runtime(), None));
        let keep = hardware.config.trainer.keep();
        let work = Workload { tokens, targets, longest: prefix + tokens, prefix, keep };
        let plan = Footprint { config: hardware.shape, runtime }.plan(
            &work,
            hardware.config.lora.size(),
            None,
        );
        let of = |earlier, tokens, targets| {
            flops.training(earlier, tokens, targets) + flops.recomputed(plan, earlier, tokens)
        };
        (of(0, prefix, 0) + rows as f64 * of(prefix, tokens, targets))
            / (self.peak_flops * EFFICIENCY)
    }

    /// On one device. Each decoding step reads the weights, and the cache of every episode in it.
    fn sampling_seconds(
        &self,
        episode: Episode,
        episodes: f64,
        at_once: usize,
        per_prompt: usize,
    ) -> f64 {
        let (Episode { prompt, sampled }, hardware) = (episode, self.hardware);
        let size = Footprint { config: hardware.shape, runtime: hardware.runtime() };
        let weights = (episodes / at_once as f64).max(1.0) * size.weights() as f64;
        let bytes = sampled as f64 * (weights + episodes * size.cache(prompt + sampled / 2) as f64);
        let prefill = self.flops.forward(0, prompt, 0) / per_prompt as f64;
        let flops = episodes * (prefill + self.flops.forward(prompt, sampled, sampled));
        (bytes / self.bandwidth + flops / self.peak_flops) / EFFICIENCY
    }
}

impl std::fmt::Display for Episode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "each reading {} tokens and writing {}", self.prompt, self.sampled)
    }
}

fn hours(stage: &'static str, seconds: f64, assumes: String) -> StageHours {
    StageHours { stage, hours: Some(seconds / 3600.0), assumes }
}

fn devices(count: usize) -> String {
    format!("{count} device{}", if count == 1 { "" } else { "s" })
}
