use anyhow::Result;
use arc_jobs::{Peak, TimePlan};
use arc_model::PAGE_TOKENS;
use clap::Args;

use super::audit;
use super::options::{NamedConfig, for_stage};
use super::planned_hardware::PlannedHardware;
use crate::table::{facts, share, spread};
use crate::terminal;

const GIB: f64 = (1 << 30) as f64;

#[derive(Args)]
pub(super) struct Plan {
    #[command(flatten)]
    config: NamedConfig,
    #[command(flatten)]
    hardware: PlannedHardware,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

impl Plan {
    pub(super) fn run(&self) -> Result<()> {
        let config = for_stage(self.config.load()?, "sft", false)?;
        let config = for_stage(config, "rl", false)?;
        let plan = arc_jobs::plan(&self.hardware.job(config)?)?;
        for (work, advice) in
            plan.peaks.iter().filter_map(|peak| Some((peak.work, peak.advice.as_ref()?)))
        {
            terminal::warn(&format!("{work} will not fit in memory: {advice}"));
        }
        if self.json {
            return terminal::print_json(&plan);
        }
        let millions = plan.parameters as f64 / 1e6;
        let mut lines = vec![
            ("model", format!("{millions:.0}M parameters, {}", plan.runtime)),
            ("  back end", format!("{}, as {}", plan.backend, plan.backend_reason)),
            ("  chat format", plan.chat_format.to_string()),
            ("weights", gib(plan.weights_bytes)),
            ("episode budget", format!("{} tokens", plan.episode_tokens)),
            ("sampler", format!("up to {} episodes at once", plan.max_episodes)),
            ("  KV cache", cache(&plan)),
        ];
        lines.push(("peak memory", format!("of {} on each device", gib(plan.device_bytes))));
        let works: Vec<String> = plan.peaks.iter().map(|peak| format!("  {}", peak.work)).collect();
        for (work, peak) in works.iter().zip(&plan.peaks) {
            let part = |(name, bytes): (_, &u64)| format!("{name} {:.1}", *bytes as f64 / GIB);
            let parts = peak.parts.iter().map(part).collect::<Vec<_>>().join(", ");
            lines.push((work, format!("{} at {} tokens ({parts})", gib(peak.bytes), peak.tokens)));
            let sharded = format!("FSDP2 shards the weights over {} ranks", peak.shards);
            lines.extend((peak.shards > 1).then_some(("", sharded)));
            lines.extend(recomputing(peak).map(|text| ("", text)));
        }
        lines.extend(times(&plan.time));
        for tasks in plan.tasks.iter().filter(|tasks| tasks.tasks > 0) {
            let (playable, lengths) =
                (share(tasks.playable, tasks.tasks), spread(&tasks.prompt_tokens));
            lines.push((tasks.stage, format!("{playable} tasks leave room for an answer")));
            lines.extend(lengths.map(|lengths| ("  prompt tokens", lengths)));
        }
        let Some(sft) = &plan.sft else {
            let advice = "no traces yet: run `arc-train distill`, or set `sft.data`";
            lines.push(("sft", advice.to_owned()));
            return terminal::print(&facts(&lines));
        };
        let usable = share(sft.audit.answered, sft.audit.records());
        lines.push(("sft", format!("{} steps", sft.steps)));
        let traces = format!("{usable} fit in {} tokens and end in an answer", sft.max_tokens);
        lines.push(("  traces", traces));
        terminal::print(&format!("{}\n{}", facts(&lines), facts(&audit::describe(&sft.audit))))
    }
}

fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / GIB)
}

fn cache(plan: &arc_jobs::RunPlan) -> String {
    /// A common length of ARC episodes.
    const USUAL: usize = 4000;
    let (size, tokens, whole) = (gib(plan.cache_bytes), plan.cache_tokens, plan.episodes_at_once);
    let text = format!("{size} for {tokens} tokens: {whole} whole episodes");
    match plan.episode_tokens > USUAL {
        true => {
            format!("{text}, or {} of {USUAL} tokens", tokens / USUAL.next_multiple_of(PAGE_TOKENS))
        }
        false => text,
    }
}

fn recomputing(peak: &Peak) -> Option<String> {
    let layers = peak.layers?;
    let mut text = match layers.without_products {
        0 => "nothing is recomputed".to_owned(),
        count => format!("{count} layers recompute their products"),
    };
    if layers.without_attention > 0 {
        text += &format!(", and {} their attention", layers.without_attention);
    }
    if peak.host_bytes > 0 {
        text += &format!("; {} offload {} to the host", layers.on_host, gib(peak.host_bytes));
    }
    Some(text)
}

fn times(time: &TimePlan) -> Vec<(&'static str, String)> {
    let stages = time.stages.iter().map(|stage| {
        let length = match stage.hours {
            None => "not estimated".to_owned(),
            Some(hours) if hours < 1.0 => format!("{:.1} minutes", 60.0 * hours),
            Some(hours) => format!("{hours:.1} hours"),
        };
        ("", format!("{}: {length} ({})", stage.stage, stage.assumes))
    });
    [("time", format!("assuming {}", time.assumes))].into_iter().chain(stages).collect()
}
