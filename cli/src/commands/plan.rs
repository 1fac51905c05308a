//! `arc-train plan`

use anyhow::Result;
use arc_jobs::{Peak, RunPlan, TimePlan};
use arc_model::PAGE_TOKENS;
use clap::Args;

use super::audit;
use super::config_args::{RequiredConfig, adopt_for_stage};
use super::planned_hardware::PlannedHardware;
use crate::figures::{share, spread};
use crate::table::{Fact, facts};
use crate::terminal;

const GIB: f64 = (1 << 30) as f64;
/// A common length of ARC episodes.
const TYPICAL_EPISODE_TOKENS: usize = 4000;

#[derive(Args)]
pub(super) struct PlanArgs {
    #[command(flatten)]
    config: RequiredConfig,
    #[command(flatten)]
    hardware: PlannedHardware,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

impl PlanArgs {
    pub(super) fn run(&self) -> Result<()> {
        let config = adopt_for_stage(self.config.load()?, "sft", false)?;
        let config = adopt_for_stage(config, "rl", false)?;
        let plan = arc_jobs::plan(&self.hardware.job(config)?)?;

        for peak in &plan.peaks {
            if let Some(advice) = &peak.advice {
                terminal::warn(&format!("{} will not fit in memory: {advice}", peak.work));
            }
        }
        if self.json { terminal::print_json(&plan) } else { terminal::print(&draw(&plan)) }
    }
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
    lines.extend(time_facts(&plan.time));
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

fn time_facts(time: &TimePlan) -> Vec<Fact<'static>> {
    let mut lines = vec![("time", format!("assuming {}", time.assumes))];
    for stage in &time.stages {
        let duration = match stage.hours {
            None => "not estimated".to_owned(),
            Some(hours) if hours < 1.0 => format!("{:.1} minutes", 60.0 * hours),
            Some(hours) => format!("{hours:.1} hours"),
        };
        lines.push(("", format!("{}: {duration} ({})", stage.stage, stage.assumes)));
    }
    lines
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

fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / GIB)
}
