//! `arc-train plan`

use anyhow::Result;
use arc_jobs::{DEFAULT_SPREAD, Peak, RunPlan, TimeOptions};
use arc_model::PAGE_TOKENS;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::audit;
use super::config_args::{RequiredConfig, adopt_for_stage};
use super::plan_time::time_facts;
use super::planned_hardware::PlannedHardware;
use crate::figures::{GIB, gib, share, spread};
use crate::table::{Fact, facts};
use crate::terminal;

/// A common length of ARC episodes.
const TYPICAL_EPISODE_TOKENS: usize = 4000;

#[derive(Args)]
pub(super) struct PlanArgs {
    #[command(flatten)]
    config: RequiredConfig,
    #[command(flatten)]
    hardware: PlannedHardware,
    /// Also simulate RL step by step, with the real scheduler and no model. 500 steps take about two minutes
    #[arg(long)]
    simulate: bool,
    /// The number of real tokens that each simulated token stands for. Lower is slower and more exact
    #[arg(long, value_name = "TOKENS", default_value = "16", requires = "simulate", value_parser = stride())]
    stride: usize,
    /// How much the lengths of episodes are taken to vary: the standard deviation of their logarithm,
    /// from 0 to 3
    #[arg(long, value_name = "SIGMA", default_value_t = DEFAULT_SPREAD, value_parser = length_spread)]
    spread: f64,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

impl PlanArgs {
    pub(super) fn run(&self) -> Result<()> {
        let config = adopt_for_stage(self.config.load()?, "sft", false)?;
        let config = adopt_for_stage(config, "rl", false)?;
        let options = TimeOptions {
            spread: self.spread,
            simulation_stride: self.simulate.then_some(self.stride),
        };
        let plan = arc_jobs::plan(&self.hardware.job(config)?, options)?;

        for peak in &plan.peaks {
            if let Some(advice) = &peak.advice {
                terminal::warn(&format!("{} will not fit in memory: {advice}", peak.work));
            }
        }
        if self.json { terminal::print_json(&plan) } else { terminal::print(&draw(&plan)) }
    }
}

/// A stride must divide a page of the KV cache.
fn stride() -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(["1", "4", "16", "64"]).try_map(|text| text.parse::<usize>())
}

fn length_spread(text: &str) -> Result<f64, &'static str> {
    let spread = text.parse().ok().filter(|spread| (0.0..=3.0).contains(spread));
    spread.ok_or("it must be a number from 0 to 3")
}

fn draw(plan: &RunPlan) -> String {
    let million_parameters = plan.parameters as f64 / 1e6;
    let mut lines = vec![
        ("model", format!("{million_parameters:.0}M parameters, {}", plan.runtime)),
        ("  back end", format!("{}, as {}", plan.backend, plan.backend_reason)),
        ("  chat format", plan.chat_format.to_string()),
        ("weights", gib(plan.weights_bytes)),
        ("episode budget", format!("{} tokens", plan.episode_tokens)),
        ("sampler", format!("up to {} episodes at once", plan.max_episodes)),
        ("  KV cache", describe_cache(plan)),
        ("peak memory", format!("of {} on each device", gib(plan.device_bytes))),
    ];

    let peak_names: Vec<String> =
        plan.peaks.iter().map(|peak| format!("  {}", peak.work)).collect();
    for (name, peak) in peak_names.iter().zip(&plan.peaks) {
        lines.extend(peak_facts(name, peak));
    }
    lines.extend(time_facts(plan));
    lines.extend(task_facts(plan));

    let Some(sft) = &plan.sft else {
        let advice = "no traces yet: run `arc-train distill`, or set `sft.data`";
        lines.push(("sft", advice.to_owned()));
        return facts(&lines);
    };
    let usable = share(sft.audit.answered, sft.audit.records());
    let traces = format!("{usable} fit in {} tokens and end in an answer", sft.max_tokens);
    lines.push(("sft", format!("{} steps", sft.steps)));
    lines.push(("  traces", traces));
    format!("{}\n{}", facts(&lines), audit::draw(&sft.audit))
}

fn describe_cache(plan: &RunPlan) -> String {
    let size = gib(plan.cache_bytes);
    let tokens = plan.cache_tokens;
    let mut text = format!("{size} for {tokens} tokens: {} whole episodes", plan.episodes_at_once);

    if plan.episode_tokens > TYPICAL_EPISODE_TOKENS {
        let typical_episodes = tokens / TYPICAL_EPISODE_TOKENS.next_multiple_of(PAGE_TOKENS);
        text += &format!(", or {typical_episodes} of {TYPICAL_EPISODE_TOKENS} tokens");
    }
    text
}

fn peak_facts<'a>(name: &'a str, peak: &Peak) -> Vec<Fact<'a>> {
    let parts: Vec<String> = peak
        .parts
        .iter()
        .map(|(part, &bytes)| format!("{part} {:.1}", bytes as f64 / GIB))
        .collect();
    let total = format!("{} at {} tokens ({})", gib(peak.bytes), peak.tokens, parts.join(", "));

    let mut lines = vec![(name, total)];
    if peak.shards > 1 {
        lines.push(("", format!("FSDP2 shards the weights over {} ranks", peak.shards)));
    }
    if let Some(checkpointing) = describe_checkpointing(peak) {
        lines.push(("", checkpointing));
    }
    lines
}

/// Which activations are recomputed or offloaded. Returns `None` for work that does not train.
fn describe_checkpointing(peak: &Peak) -> Option<String> {
    let layers = peak.layers?;
    let mut text = match layers.without_products {
        0 => "nothing is recomputed".to_owned(),
        count => format!("{count} layers recompute their matrix multiplications"),
    };
    if layers.without_attention > 0 {
        text += &format!(", and {} their attention", layers.without_attention);
    }
    if peak.host_bytes > 0 {
        text += &format!("; {} offload {} to the host", layers.on_host, gib(peak.host_bytes));
    }
    Some(text)
}

/// For each stage that has tasks, how many of their prompts fit the episode budget.
fn task_facts(plan: &RunPlan) -> Vec<Fact<'static>> {
    let mut lines = Vec::new();
    for set in plan.tasks.iter().filter(|set| set.tasks > 0) {
        let playable = share(set.playable, set.tasks);
        lines.push((set.stage, format!("{playable} tasks leave room for an answer")));
        if let Some(lengths) = spread(&set.prompt_tokens) {
            lines.push(("  prompt tokens", lengths));
        }
    }
    lines
}
