use std::time::Duration;

use anyhow::Result;
use arc_bindings::cluster::Work;
use arc_jobs::{Evaluation, Job, Scores, SetScores};
use arc_rewards::Estimate;
use arc_runfolder::Difference;
use clap::Args;

use super::options::{AnyConfig, on_ranks};
use crate::table::{interval, percent, table};
use crate::terminal;

#[derive(Args)]
pub(super) struct Eval {
    #[command(flatten)]
    config: AnyConfig,
    /// base, sft, rl, a step such as rl/step-000010, an adapter's folder, or teacher (repeatable)
    /// [default: those of base, sft and rl that exist]
    #[arg(long, value_name = "NAME")]
    checkpoint: Vec<String>,
    /// Score each checkpoint of a live run once, until RL's last
    #[arg(long)]
    watch: bool,
    /// Also stop watching when no checkpoint has come for this long
    #[arg(long, value_name = "SECONDS", requires = "watch")]
    stop_when_idle: Option<u32>,
    /// Print a line of JSON per checkpoint
    #[arg(long)]
    json: bool,
}

impl Eval {
    pub(super) fn run(&self) -> Result<()> {
        on_ranks(self.config.load()?, Work::Eval, |job| self.evaluate(job))
    }

    fn evaluate(&self, job: &Job) -> Result<()> {
        let mut results = Vec::new();
        let take = |result: Evaluation| {
            warn_of_doubts(&result);
            if self.json {
                return terminal::print_json(&result);
            }
            if self.watch {
                return terminal::print(&(draw(&[result]) + "\n"));
            }
            results.push(result);
            Ok(())
        };
        if self.watch {
            let patience = self.stop_when_idle.map(|seconds| Duration::from_secs(seconds.into()));
            return job.watch(&self.checkpoint, patience, take);
        }
        job.eval(&self.checkpoint, take)?;
        if self.json { Ok(()) } else { terminal::print(&draw(&results)) }
    }
}

fn warn_of_doubts(result: &Evaluation) {
    for SetScores { label, scores, trained_on, .. } in &result.sets {
        for (count, what) in [
            (*trained_on, "tasks overlap tasks that this run trained on"),
            (scores.prompt_too_long, "episodes score 0, as their prompts leave no room to answer"),
            (scores.failed, "episodes could not be played; run the command again"),
            (scores.without_answers, "tasks have no answers, and are only in submission.json"),
        ] {
            if count > 0 {
                terminal::warn(&format!("{} on {label}: {count} {what}", result.checkpoint));
            }
        }
    }
}

fn draw(results: &[Evaluation]) -> String {
    let Some(first) = results.first() else { return String::new() };
    let most =
        results.iter().filter_map(|result| result.scores.pass_at_k.keys().last().copied()).max();
    let most = most.filter(|k| *k > 2);
    let title = most.map(|k| format!("pass@{k}"));
    let mut header = vec!["tasks", "checkpoint", "solved", "score", "95% interval", "pass@1"];
    header.extend(title.as_deref());
    header.extend(["fit but wrong", "unfinished", "tokens", "calls"]);

    let (mut rows, mut changes) = (Vec::new(), Vec::new());
    for place in 0..first.sets.len() {
        for Evaluation { checkpoint, sets, .. } in results {
            let SetScores { label, scores, versus, versus_originals, .. } = &sets[place];
            rows.push([vec![label.clone(), checkpoint.clone()], figures(scores, most)].concat());
            let others = versus.iter().map(|change| (&change.checkpoint[..], change));
            for (other, change) in
                others.chain(versus_originals.iter().map(|change| ("originals", change)))
            {
                let names = vec![label.clone(), format!("{checkpoint} - {other}")];
                changes.push([names, points(change)].concat());
            }
        }
    }
    if changes.is_empty() {
        return table(&header, 2, &rows);
    }
    let (score, pass_at_1) = ("score (95% interval)", "pass@1 (95% interval)");
    let of_changes = ["tasks", "paired difference", score, pass_at_1, "gained", "lost"];
    format!("{}\n{}", table(&header, 2, &rows), table(&of_changes, 2, &changes))
}

fn figures(scores: &Scores, most: Option<usize>) -> Vec<String> {
    let known = |text: Option<String>| text.unwrap_or("-".to_owned());
    let mut cells = vec![
        format!("{}/{}", scores.solved, scores.tasks - scores.without_answers),
        known(scores.score.map(percent)),
        known(scores.score_interval.map(interval)),
        known(scores.pass_at_1.map(percent)),
    ];
    cells.extend(most.map(|k| known(scores.pass_at_k.get(&k).copied().map(percent))));
    let unfinished = scores.out_of_tokens + scores.out_of_calls + scores.prompt_too_long;
    cells.extend([scores.fits_but_wrong, unfinished].map(|n| n.to_string()));
    cells.extend([format!("{:.0}", scores.episode_tokens), format!("{:.1}", scores.tool_calls)]);
    cells
}

fn points(change: &Difference) -> Vec<String> {
    let spell = |Estimate { mean, low, high }| {
        let [mean, low, high] = [mean, low, high].map(|share| 100.0 * share);
        format!("{mean:+.1} ({low:+.1} to {high:+.1})")
    };
    let (gained, lost) = (change.gained.len(), change.lost.len());
    vec![spell(change.score), spell(change.pass_at_1), gained.to_string(), lost.to_string()]
}
