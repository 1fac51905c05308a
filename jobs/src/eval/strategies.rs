//! Each strategy's score against the tokens that it spends.

use anyhow::Result;
use arc_rewards::{Estimate, task_score};

use super::report::{Spending, StrategyDifference, StrategyScores};
use super::sets::Set;
use crate::eval_sampler::EvalSampler;
use crate::strategy::{Question, Records, StrategyPlan, Tally, solve};

/// Nothing for a set of copies, or for one without puzzles.
pub(super) fn score_strategies(
    (sampler, checkpoint): (&mut EvalSampler, &str),
    plans: &[StrategyPlan],
    set: &Set,
    records: &mut Records,
) -> Result<Vec<StrategyScores>> {
    let questions = Question::all(if set.copy_of.is_none() { &set.tasks } else { &[] }, sampler)?;
    let (mut all, mut previous) = (Vec::new(), None::<(&StrategyPlan, Vec<f64>)>);
    for plan in plans.iter().filter(|_| !questions.is_empty()) {
        let tallies = solve((sampler, checkpoint), plan, &questions, records, &|_, _| Ok(()))?;
        let at = |most| spending(plan, &tallies, &task_scores(set, &tallies, most), most);
        let caps = (1..plan.most).filter(|most| most.is_power_of_two());
        let scores = task_scores(set, &tallies, plan.most);
        let versus = previous.filter(|_| !scores.is_empty()).map(|(other, theirs)| {
            let changes: Vec<f64> =
                scores.iter().zip(theirs).map(|(own, theirs)| own - theirs).collect();
            let moved = |sign: f64| changes.iter().filter(|change| *change * sign > 0.0).count();
            let score = Estimate::of_differences(&changes);
            StrategyDifference {
                strategy: other.strategy,
                score,
                gained: moved(1.0),
                lost: moved(-1.0),
            }
        });
        let (strategy, failed) = (plan.strategy, tallies.iter().map(Tally::failed).sum());
        let total = spending(plan, &tallies, &scores, plan.most);
        let curve = caps.map(at).chain([total.clone()]).collect();
        all.push(StrategyScores { strategy, total, curve, versus, failed });
        previous = Some((plan, scores));
    }
    Ok(all)
}

/// Of the tasks that have answers.
fn task_scores(set: &Set, tallies: &[Tally], most: usize) -> Vec<f64> {
    let puzzles = set.tasks.iter().filter_map(|task| task.puzzle()).zip(tallies);
    let scores = puzzles.filter_map(|(task, tally)| {
        let [first, second] = tally.guesses(most);
        Some(task_score(task.answers.as_ref()?, &[&first, &second]))
    });
    scores.collect()
}

fn spending(plan: &StrategyPlan, tallies: &[Tally], scores: &[f64], most: usize) -> Spending {
    let score = (!scores.is_empty()).then(|| Estimate::of_scores(scores));
    let mut spent = Spending {
        max_episodes: most,
        score: score.map(|estimate| estimate.mean),
        score_interval: score.map(|estimate| [estimate.low, estimate.high]),
        solved: scores.iter().filter(|score| **score == 1.0).count(),
        decided: tallies.iter().filter(|tally| tally.agreement(most) >= plan.agreement).count(),
        ..Spending::default()
    };
    for effort in tallies.iter().flat_map(|tally| tally.efforts(most)) {
        spent.episodes += 1;
        spent.tokens += effort.tokens;
        spent.written_tokens += effort.written_tokens;
    }
    let has_trained = plan.tuned.as_ref().is_some_and(|tuned| most > tuned.start);
    for tuning in tallies.iter().filter_map(|tally| tally.tuning.as_ref()).filter(|_| has_trained) {
        spent.episodes += tuning.episodes;
        spent.tokens += tuning.tokens;
        spent.written_tokens += tuning.written_tokens;
        spent.trained_tokens += tuning.trained_tokens;
        spent.tuned += usize::from(tuning.updates > 0);
    }
    spent
}
