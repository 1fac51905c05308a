use anyhow::Result;
use clap::Args;

use super::{NamedConfig, audit};
use crate::table::{facts, share, spread};
use crate::terminal;

#[derive(Args)]
pub(super) struct Plan {
    #[command(flatten)]
    config: NamedConfig,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

impl Plan {
    pub(super) fn run(&self) -> Result<()> {
        let plan = self.config.job()?.plan()?;
        if self.json {
            return terminal::print_json(&plan);
        }
        let gib = |bytes: u64| format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30));
        let millions = plan.parameters as f64 / 1e6;
        let (episodes, cache) = (plan.episodes_at_once, gib(plan.cache_bytes));
        let mut lines = vec![
            ("model", format!("{millions:.0}M parameters, {}", plan.runtime)),
            ("weights", gib(plan.weights_bytes)),
            ("episode budget", format!("{} tokens", plan.episode_tokens)),
            ("sampler", format!("{episodes} episodes at once, in a cache of {cache}")),
        ];
        for tasks in &plan.tasks {
            let (playable, lengths) =
                (share(tasks.playable, tasks.tasks), spread(&tasks.prompt_tokens));
            lines.push((tasks.stage, format!("{playable} tasks leave room for an answer")));
            lines.extend(lengths.map(|lengths| ("  prompt tokens", lengths)));
        }
        let Some(sft) = &plan.sft else {
            lines.push((
                "sft",
                "no traces yet: run `arc-train distill`, or set `sft.data`".to_owned(),
            ));
            return terminal::print(&facts(&lines));
        };
        let usable = share(sft.audit.answered, sft.audit.records());
        lines.push(("sft", format!("{} steps", sft.steps)));
        lines.push((
            "  traces",
            format!("{usable} fit in {} tokens and end in an answer", sft.max_tokens),
        ));
        terminal::print(&format!("{}\n{}", facts(&lines), facts(&audit::describe(&sft.audit))))
    }
}
