//! Scores each strategy of `eval.strategies`, against the episodes and tokens that it spends.
//!
//! A strategy decides how many episodes a puzzle gets, and whether the adapter is trained at test
//! time. `crate::strategy` plays the episodes. This file only summarises them.

use anyhow::Result;
use arc_envs::EnvTask;
use arc_rewards::{Estimate, task_score};
use arc_settings::Strategy;

use super::report::{Spending, StrategyDifference, StrategyScores};
use super::sets::EvalSet;
use crate::eval_sampler::EvalSampler;
use crate::strategy::{Question, Records, StrategyPlan, Tally, solve};

/// Plays what `records` lack, and compares each strategy with the strategy before it. The result is
/// empty for a set that is a copy or has no puzzles.
pub(super) fn score_strategies(
    sampler: &mut EvalSampler,
    checkpoint: &str,
    plans: &[StrategyPlan],
    set: &EvalSet,
    records: &mut Records,
) -> Result<Vec<StrategyScores>> {
    let tasks: &[EnvTask] = if set.is_original() { &set.tasks } else { &[] };
    let questions = Question::all(tasks, sampler)?;
    if questions.is_empty() {
        return Ok(Vec::new());
    }

    let mut reports = Vec::new();
    let mut previous: Option<(Strategy, Vec<f64>)> = None;
    for plan in plans {
        let tallies = solve(sampler, checkpoint, plan, &questions, records, &|_, _| Ok(()))?;
        let scores = task_scores(set, &tallies, plan.most);
        let total = spending(plan, &tallies, &scores, plan.most);

        let mut curve = Vec::new();
        for cap in (1..plan.most).filter(|cap| cap.is_power_of_two()) {
            curve.push(spending(plan, &tallies, &task_scores(set, &tallies, cap), cap));
        }
        curve.push(total.clone());

        let versus = match previous {
            Some((baseline, baseline_scores)) if !scores.is_empty() => {
                Some(paired_difference(&scores, baseline, &baseline_scores))
            }
            _ => None,
        };
        let failed = tallies.iter().map(Tally::failed).sum();
        reports.push(StrategyScores { strategy: plan.strategy, total, curve, versus, failed });
        previous = Some((plan.strategy, scores));
    }
    Ok(reports)
}

/// The official score of each puzzle that has answers, if only its first `max_episodes` vote.
fn task_scores(set: &EvalSet, tallies: &[Tally], max_episodes: usize) -> Vec<f64> {
    let puzzles = set.tasks.iter().filter_map(|task| task.puzzle());
    let mut scores = Vec::new();
    for (puzzle, tally) in puzzles.zip(tallies) {
        if let Some(answers) = &puzzle.answers {
            let [first, second] = tally.guesses(max_episodes);
            scores.push(task_score(answers, &[&first, &second]));
        }
    }
    scores
}

fn paired_difference(
    scores: &[f64],
    baseline: Strategy,
    baseline_scores: &[f64],
) -> StrategyDifference {
    let changes: Vec<f64> =
        scores.iter().zip(baseline_scores).map(|(score, baseline)| score - baseline).collect();
    StrategyDifference {
        strategy: baseline,
        score: Estimate::of_differences(&changes),
        gained: changes.iter().filter(|change| **change > 0.0).count(),
        lost: changes.iter().filter(|change| **change < 0.0).count(),
    }
}

/// A strategy's score and cost, had it stopped after `max_episodes` episodes of each task.
fn spending(
    plan: &StrategyPlan,
    tallies: &[Tally],
    scores: &[f64],
    max_episodes: usize,
) -> Spending {
    let score = (!scores.is_empty()).then(|| Estimate::of_scores(scores));
    let is_decided = |tally: &&Tally| tally.agreement(max_episodes) >= plan.agreement;
    let mut spent = Spending {
        max_episodes,
        score: score.map(|estimate| estimate.mean),
        score_interval: score.map(|estimate| [estimate.low, estimate.high]),
        solved: scores.iter().filter(|score| **score == 1.0).count(),
        decided: tallies.iter().filter(is_decided).count(),
        ..Spending::default()
    };

    for effort in tallies.iter().flat_map(|tally| tally.efforts(max_episodes)) {
        spent.episodes += 1;
        spent.tokens += effort.tokens;
        spent.written_tokens += effort.written_tokens;
    }

    // Test-time training counts only once an episode of the trained adapter does.
    let has_trained = plan.tuned.as_ref().is_some_and(|tuned| max_episodes > tuned.start);
    if has_trained {
        for tuning in tallies.iter().filter_map(|tally| tally.tuning.as_ref()) {
            spent.episodes += tuning.episodes;
            spent.tokens += tuning.tokens;
            spent.written_tokens += tuning.written_tokens;
            spent.trained_tokens += tuning.trained_tokens;
            spent.tuned += usize::from(tuning.updates > 0);
        }
    }
    spent
}
