//! The tables that `eval` prints.

use arc_jobs::{EqualTokens, Evaluation, SetScores};
use arc_rewards::Estimate;

use crate::figures::{interval, percent};
use crate::table::table;

/// One checkpoint's scores on one set of tasks.
struct ScoredSet<'a> {
    checkpoint: &'a str,
    set: &'a SetScores,
}

impl ScoredSet<'_> {
    /// The label of a row that subtracts the scores of the checkpoint `other`. A checkpoint is
    /// compared with itself when a copy of a set is compared with the original set.
    fn difference_label(&self, other: &str) -> String {
        let other = if other == self.checkpoint { "originals" } else { other };
        format!("{} - {other}", self.checkpoint)
    }
}

/// The columns that only some evaluations need.
#[derive(Clone, Copy)]
struct OptionalColumns {
    /// The largest k for which any checkpoint has a pass@k, if that k is above 2.
    pass_at_k: Option<usize>,
    reward: bool,
}

impl OptionalColumns {
    fn of(results: &[Evaluation]) -> Self {
        let largest_k = results
            .iter()
            .filter_map(|result| result.scores.pass_at_k.keys().last().copied())
            .max();
        Self {
            pass_at_k: largest_k.filter(|&k| k > 2),
            reward: results.iter().any(|result| result.scores.reward.is_some()),
        }
    }
}

/// Draws each table that has rows. All `results` must be of the same sets of tasks.
pub(super) fn draw(results: &[Evaluation]) -> String {
    let Some(first) = results.first() else {
        return String::new();
    };

    // The rows of one set stay together, so that its checkpoints are easy to compare.
    let mut scored_sets = Vec::new();
    for set_index in 0..first.sets.len() {
        for Evaluation { checkpoint, sets, .. } in results {
            scored_sets.push(ScoredSet { checkpoint, set: &sets[set_index] });
        }
    }

    let columns = OptionalColumns::of(results);
    let tables = [
        scores_table(&scored_sets, columns),
        differences_table(&scored_sets, columns),
        equal_tokens_table(&scored_sets),
        strategies_table(results),
        strategy_differences_table(results),
    ];
    tables.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn scores_table(scored_sets: &[ScoredSet], columns: OptionalColumns) -> Option<String> {
    let pass_at_k_title = columns.pass_at_k.map(|k| format!("pass@{k}"));
    let mut header = vec!["tasks", "checkpoint", "solved", "score", "95% interval", "pass@1"];
    header.extend(pass_at_k_title.as_deref());
    if columns.reward {
        header.push("reward");
    }
    header.extend(["fit but wrong", "unfinished", "tokens", "calls"]);

    let rows: Vec<_> = scored_sets.iter().map(|scored| scores_row(scored, columns)).collect();
    table_unless_empty(&header, 2, &rows)
}

fn scores_row(scored: &ScoredSet, columns: OptionalColumns) -> Vec<String> {
    let scores = &scored.set.scores;
    let incomplete_mark = if scores.failed > 0 { " (incomplete)" } else { "" };
    let mut cells = vec![
        scored.set.label.clone(),
        scored.checkpoint.to_owned(),
        format!("{}/{}", scores.solved, scores.tasks - scores.without_answers),
        or_dash(scores.score.map(percent)) + incomplete_mark,
        or_dash(scores.score_interval.map(interval)),
        or_dash(scores.pass_at_1.map(percent)),
    ];

    if let Some(k) = columns.pass_at_k {
        cells.push(or_dash(scores.pass_at_k.get(&k).copied().map(percent)));
    }
    if columns.reward {
        cells.push(or_dash(scores.reward.map(|reward| format!("{:.3}", reward.mean))));
    }

    let unfinished = scores.out_of_tokens + scores.out_of_calls + scores.prompt_too_long;
    cells.extend([
        scores.fits_but_wrong.to_string(),
        unfinished.to_string(),
        format!("{:.0}", scores.episode_tokens),
        format!("{:.1}", scores.tool_calls),
    ]);
    cells
}

fn differences_table(scored_sets: &[ScoredSet], columns: OptionalColumns) -> Option<String> {
    let mut header =
        vec!["tasks", "paired difference", "score (95% interval)", "pass@1 (95% interval)"];
    if columns.reward {
        header.push("reward (95% interval)");
    }
    header.extend(["gained", "lost"]);

    let mut rows = Vec::new();
    for scored in scored_sets {
        let set = scored.set;
        for difference in set.versus.iter().chain(&set.versus_originals) {
            let mut cells = vec![
                set.label.clone(),
                scored.difference_label(&difference.checkpoint),
                percentage_points(difference.score),
                percentage_points(difference.pass_at_1),
            ];
            if columns.reward {
                cells.push(or_dash(difference.reward.map(reward_difference)));
            }
            cells.push(difference.gained.len().to_string());
            cells.push(difference.lost.len().to_string());
            rows.push(cells);
        }
    }
    table_unless_empty(&header, 2, &rows)
}

fn equal_tokens_table(scored_sets: &[ScoredSet]) -> Option<String> {
    let header = ["tasks", "at equal tokens", "k", "tokens written", "pass@k (95% interval)"];

    let mut rows = Vec::new();
    for scored in scored_sets {
        if let Some(EqualTokens { checkpoint, k, tokens, pass_at_k }) = &scored.set.at_equal_tokens
        {
            rows.push(vec![
                scored.set.label.clone(),
                scored.difference_label(checkpoint),
                format!("{} : {}", k[0], k[1]),
                format!("{:.0} : {:.0}", tokens[0], tokens[1]),
                percentage_points(*pass_at_k),
            ]);
        }
    }
    table_unless_empty(&header, 2, &rows)
}

/// Each strategy's score and cost, with a row for each cap on the episodes of a task.
fn strategies_table(results: &[Evaluation]) -> Option<String> {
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

    let mut rows = Vec::new();
    for ScoredSet { checkpoint, set } in by_checkpoint(results) {
        for scores in &set.strategies {
            for point in &scores.curve {
                rows.push(vec![
                    set.label.clone(),
                    checkpoint.to_owned(),
                    scores.strategy.name().to_owned(),
                    point.max_episodes.to_string(),
                    or_dash(point.score.map(percent)),
                    or_dash(point.score_interval.map(interval)),
                    point.decided.to_string(),
                    point.episodes.to_string(),
                    point.tokens.to_string(),
                    point.written_tokens.to_string(),
                ]);
            }
        }
    }
    table_unless_empty(&header, 3, &rows)
}

fn strategy_differences_table(results: &[Evaluation]) -> Option<String> {
    let header =
        ["tasks", "checkpoint", "paired difference", "score (95% interval)", "gained", "lost"];

    let mut rows = Vec::new();
    for ScoredSet { checkpoint, set } in by_checkpoint(results) {
        for scores in &set.strategies {
            if let Some(difference) = &scores.versus {
                rows.push(vec![
                    set.label.clone(),
                    checkpoint.to_owned(),
                    format!("{} - {}", scores.strategy.name(), difference.strategy.name()),
                    percentage_points(difference.score),
                    difference.gained.to_string(),
                    difference.lost.to_string(),
                ]);
            }
        }
    }
    table_unless_empty(&header, 3, &rows)
}

/// All sets of the first checkpoint, then all sets of the second, and so on.
fn by_checkpoint(results: &[Evaluation]) -> impl Iterator<Item = ScoredSet<'_>> {
    results.iter().flat_map(|result| {
        result.sets.iter().map(|set| ScoredSet { checkpoint: &result.checkpoint, set })
    })
}

fn table_unless_empty(
    header: &[&str],
    label_columns: usize,
    rows: &[Vec<String>],
) -> Option<String> {
    (!rows.is_empty()).then(|| table(header, label_columns, rows))
}

/// A difference of two fractions with its interval, such as "+2.5 (-1.0 to +6.0)".
fn percentage_points(Estimate { mean, low, high }: Estimate) -> String {
    format!("{:+.1} ({:+.1} to {:+.1})", 100.0 * mean, 100.0 * low, 100.0 * high)
}

fn reward_difference(Estimate { mean, low, high }: Estimate) -> String {
    format!("{mean:+.3} ({low:+.3} to {high:+.3})")
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("-".to_owned())
}
