use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use arc_jobs::{EqualTokens, Evaluation, Job, Scores, SetScores, StrategyScores};
use arc_rewards::Estimate;
use arc_runfolder::Difference;
use arc_settings::Strategy;
use clap::Args;

use super::options::{AnyConfig, for_checkpoints, on_ranks, strategies};
use crate::python::cluster::Work;
use crate::table::{interval, percent, table};
use crate::terminal;

#[derive(Args)]
pub(super) struct Eval {
    #[command(flatten)]
    config: AnyConfig,
    /// base, sft, rl, best, a step such as rl/step-000010, an adapter's folder, or teacher (repeatable)
    /// [default: those of base, sft and rl that exist]
    #[arg(long, value_name = "NAME")]
    checkpoint: Vec<String>,
    /// Compare each with another run's stored evaluation on the same tasks, as of another model: that
    /// run's folder, or a folder in its eval/
    #[arg(long, value_name = "DIR", conflicts_with = "watch")]
    versus: Option<PathBuf>,
    /// Also score this way of dividing episodes among puzzles, against the tokens that it spends
    /// (repeatable) [default: eval.strategies]
    #[arg(long, value_parser = strategies())]
    strategy: Vec<Strategy>,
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
        let mut config = for_checkpoints(self.config.load()?, &self.checkpoint)?;
        if !self.strategy.is_empty() {
            config.eval.strategies.clone_from(&self.strategy);
        }
        on_ranks(config, Work::Eval, |job| self.evaluate(job))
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
            return arc_jobs::watch(job, &self.checkpoint, patience, take);
        }
        let ended = arc_jobs::eval(job, &self.checkpoint, self.versus.as_deref(), take);
        // The results so far are shown even if a later one has failed, or one is incomplete.
        terminal::print(&draw(&results)).and(ended)
    }
}

fn warn_of_doubts(result: &Evaluation) {
    for SetScores { label, scores, trained_on, strategies, .. } in &result.sets {
        let failed = scores.failed + strategies.iter().map(|own| own.failed).sum::<usize>();
        for (count, what) in [
            (*trained_on, "tasks overlap tasks that it was trained on"),
            (scores.prompt_too_long, "episodes score 0, as their prompts leave no room to answer"),
            (failed, "episodes could not be played, so the score is incomplete"),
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
    let has_rewards = results.iter().any(|result| result.scores.reward.is_some());
    header.extend(has_rewards.then_some("reward"));
    header.extend(["fit but wrong", "unfinished", "tokens", "calls"]);

    let (mut rows, mut changes, mut matched) = (Vec::new(), Vec::new(), Vec::new());
    for place in 0..first.sets.len() {
        for Evaluation { checkpoint, sets, .. } in results {
            let SetScores { label, scores, versus, versus_originals, at_equal_tokens, .. } =
                &sets[place];
            rows.push(
                [vec![label.clone(), checkpoint.clone()], figures(scores, most, has_rewards)]
                    .concat(),
            );
            let names = |other: &str| {
                let other = if other == checkpoint { "originals" } else { other };
                vec![label.clone(), format!("{checkpoint} - {other}")]
            };
            for change in versus.iter().chain(versus_originals) {
                changes.push([names(&change.checkpoint), points(change, has_rewards)].concat());
            }
            matched.extend(
                at_equal_tokens
                    .iter()
                    .map(|change| [names(&change.checkpoint), at_equal_cost(change)].concat()),
            );
        }
    }
    let mut of_changes =
        vec!["tasks", "paired difference", "score (95% interval)", "pass@1 (95% interval)"];
    of_changes.extend(has_rewards.then_some("reward (95% interval)"));
    of_changes.extend(["gained", "lost"]);
    let of_matched =
        vec!["tasks", "at equal tokens", "k", "tokens written", "pass@k (95% interval)"];
    let tables = [(header, rows), (of_changes, changes), (of_matched, matched)];
    let drawn = tables
        .iter()
        .filter(|(_, rows)| !rows.is_empty())
        .map(|(header, rows)| table(header, 2, rows));
    drawn.chain(draw_strategies(results)).collect::<Vec<_>>().join("\n")
}

fn draw_strategies(results: &[Evaluation]) -> Vec<String> {
    let (mut rows, mut changes) = (Vec::new(), Vec::new());
    for Evaluation { checkpoint, sets, .. } in results {
        for (set, own) in
            sets.iter().flat_map(|set| set.strategies.iter().map(move |own| (set, own)))
        {
            let StrategyScores { strategy, curve, versus, .. } = own;
            let names = |name: String| vec![set.label.clone(), checkpoint.clone(), name];
            rows.extend(curve.iter().map(|at| {
                let mut cells = names(strategy.name().to_owned());
                cells.extend([
                    at.max_episodes.to_string(),
                    known(at.score.map(percent)),
                    known(at.score_interval.map(interval)),
                ]);
                cells.extend(
                    [at.decided, at.episodes, at.tokens, at.written_tokens].map(|n| n.to_string()),
                );
                cells
            }));
            changes.extend(versus.iter().map(|change| {
                let mut cells = names(format!("{} - {}", strategy.name(), change.strategy.name()));
                cells.extend([
                    in_points(change.score),
                    change.gained.to_string(),
                    change.lost.to_string(),
                ]);
                cells
            }));
        }
    }
    let header = [
        "tasks",
        "checkpoint",
        "strategy",
        "at most",
        "score",
        "95% interval",
        "decided",
        "episodes",
        "tokens",
        "written",
    ];
    let of_changes =
        ["tasks", "checkpoint", "paired difference", "score (95% interval)", "gained", "lost"];
    let tables = [(&header[..], rows), (&of_changes[..], changes)];
    tables
        .iter()
        .filter(|(_, rows)| !rows.is_empty())
        .map(|(header, rows)| table(header, 3, rows))
        .collect()
}

fn figures(scores: &Scores, most: Option<usize>, has_rewards: bool) -> Vec<String> {
    let mut cells = vec![
        format!("{}/{}", scores.solved, scores.tasks - scores.without_answers),
        known(scores.score.map(percent)) + if scores.failed > 0 { " (incomplete)" } else { "" },
        known(scores.score_interval.map(interval)),
        known(scores.pass_at_1.map(percent)),
    ];
    cells.extend(most.map(|k| known(scores.pass_at_k.get(&k).copied().map(percent))));
    cells.extend(
        has_rewards.then(|| known(scores.reward.map(|reward| format!("{:.3}", reward.mean)))),
    );
    let unfinished = scores.out_of_tokens + scores.out_of_calls + scores.prompt_too_long;
    cells.extend([scores.fits_but_wrong, unfinished].map(|n| n.to_string()));
    cells.extend([format!("{:.0}", scores.episode_tokens), format!("{:.1}", scores.tool_calls)]);
    cells
}

fn points(change: &Difference, has_rewards: bool) -> Vec<String> {
    let mut cells = vec![in_points(change.score), in_points(change.pass_at_1)];
    let reward = |Estimate { mean, low, high }| format!("{mean:+.3} ({low:+.3} to {high:+.3})");
    cells.extend(has_rewards.then(|| known(change.reward.map(reward))));
    cells.extend([&change.gained, &change.lost].map(|ids| ids.len().to_string()));
    cells
}

fn at_equal_cost(EqualTokens { k, tokens, pass_at_k, .. }: &EqualTokens) -> Vec<String> {
    vec![
        format!("{} : {}", k[0], k[1]),
        format!("{:.0} : {:.0}", tokens[0], tokens[1]),
        in_points(*pass_at_k),
    ]
}

fn in_points(Estimate { mean, low, high }: Estimate) -> String {
    let [mean, low, high] = [mean, low, high].map(|share| 100.0 * share);
    format!("{mean:+.1} ({low:+.1} to {high:+.1})")
}

fn known(text: Option<String>) -> String {
    text.unwrap_or("-".to_owned())
}
