use anyhow::Result;
use arc_jobs::{Evaluation, Scores};
use clap::Args;

use super::AnyConfig;
use crate::table::table;
use crate::terminal;

const HEADER: [&str; 7] =
    ["tasks", "checkpoint", "solved", "score", "pass@1", "fit but wrong", "out of tokens"];

#[derive(Args)]
pub(super) struct Eval {
    #[command(flatten)]
    config: AnyConfig,
    /// base, sft, rl, or an adapter's folder (repeatable) [default: all three that exist]
    #[arg(long, value_name = "NAME")]
    checkpoint: Vec<String>,
    /// Print a line of JSON per checkpoint
    #[arg(long)]
    json: bool,
}

impl Eval {
    pub(super) fn run(&self) -> Result<()> {
        let mut results = Vec::new();
        self.config.job()?.eval(&self.checkpoint, |result| {
            let Scores { prompt_too_long, failed, .. } = result.scores;
            if prompt_too_long > 0 {
                terminal::warn(&format!(
                    "{prompt_too_long} episodes score 0: their prompt leaves no room to answer"
                ));
            }
            if failed > 0 {
                terminal::warn(&format!("{failed} episodes could not be played, and are left out"));
            }
            if self.json {
                terminal::print_json(&result)?;
            }
            results.push(result);
            Ok(())
        })?;
        if self.json { Ok(()) } else { terminal::print(&draw(&results)) }
    }
}

fn draw(results: &[Evaluation]) -> String {
    let mut rows = Vec::new();
    for set in 0..results.first().map_or(0, |first| first.sets.len()) {
        for result in results {
            let scores = &result.sets[set].scores;
            rows.push(vec![
                result.sets[set].label.clone(),
                result.checkpoint.clone(),
                format!("{}/{}", scores.solved, scores.tasks),
                format!("{:.1}%", 100.0 * scores.score),
                format!("{:.1}%", 100.0 * scores.pass_at_1),
                scores.fits_but_wrong.to_string(),
                (scores.out_of_tokens + scores.prompt_too_long).to_string(),
            ]);
        }
    }
    table(&HEADER, 2, &rows)
}
