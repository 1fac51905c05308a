//! Turns a checkpoint's episodes into the means, counts and paired differences that are reported.

use std::collections::BTreeMap;

use arc_envs::fingerprint;
use arc_rewards::Estimate;
use arc_rollout::Ending;
use arc_runfolder::{Difference, FORMAT_VERSION, TaskScore};
use arc_settings::EvalSettings;
use serde_json::{Value, json};

use super::report::{EqualTokens, Evaluation, Scores, SetScores};
use super::sets::EvalSet;
use super::task_result::TaskResult;
use crate::journal::{Effort, Episodes};

/// How a checkpoint did on each task of each set.
pub(super) struct TaskResults {
    checkpoint: String,
    /// Indexed by set, and then by task.
    pub(super) sets: Vec<Vec<TaskResult>>,
}

impl TaskResults {
    pub(super) fn of(
        checkpoint: &str,
        sets: &[EvalSet],
        episodes: &Episodes,
        settings: &EvalSettings,
    ) -> Self {
        let results_of = |set: &EvalSet| {
            let mut results = Vec::new();
            for (task, key) in set.tasks.iter().zip(&set.keys) {
                let samples: Vec<_> =
                    (0..settings.samples).map(|sample| episodes.get(key, sample)).collect();
                results.push(TaskResult::of(task, &samples, settings.attempts));
            }
            results
        };
        Self { checkpoint: checkpoint.to_owned(), sets: sets.iter().map(results_of).collect() }
    }

    /// The report, without strategies. `trained_on` has a count for each set, or is empty.
    pub(super) fn summarise(
        &self,
        sets: &[EvalSet],
        trained_on: &[usize],
        baseline: Option<&Self>,
    ) -> Evaluation {
        let versus_baseline = |indices: &[usize]| self.difference(indices, baseline?, indices);

        let mut set_scores = Vec::new();
        for (index, set) in sets.iter().enumerate() {
            let mut versus_originals = None;
            let mut at_equal_tokens = None;
            if let Some(original) = set.copy_of {
                versus_originals = self.difference(&[index], self, &[original]);
                if set.rules.is_single_pass {
                    at_equal_tokens = self.at_equal_tokens(index, self, original);
                }
            }
            set_scores.push(SetScores {
                label: set.label.clone(),
                fingerprint: fingerprint(&set.tasks),
                max_calls: set.rules.max_calls,
                trained_on: trained_on.get(index).copied().unwrap_or(0),
                scores: Scores::of(&self.results_in(&[index])),
                versus: versus_baseline(&[index]),
                versus_originals,
                at_equal_tokens,
                strategies: Vec::new(),
            });
        }

        let originals: Vec<usize> =
            (0..sets.len()).filter(|&index| sets[index].is_original()).collect();
        Evaluation {
            checkpoint: self.checkpoint.clone(),
            scores: Scores::of(&self.results_in(&originals)),
            complete: self.sets.iter().flatten().all(|result| result.failed == 0),
            versus: versus_baseline(&originals),
            sets: set_scores,
            format_version: FORMAT_VERSION,
        }
    }

    /// A JSON object from the id of each task in a set to the task's scores.
    pub(super) fn scores_by_task(&self, set_index: usize) -> Value {
        let results = self.sets[set_index].iter();
        results.map(|result| (result.id.clone(), json!(result.task_score()))).collect()
    }

    /// The paired difference in pass@k between one of these sets and one of `other`'s, at an equal
    /// token budget.
    pub(super) fn at_equal_tokens(
        &self,
        set_index: usize,
        other: &Self,
        other_set_index: usize,
    ) -> Option<EqualTokens> {
        let results = &self.sets[set_index];
        let other_results = &other.sets[other_set_index];
        let tokens = mean_written_tokens(results);
        let other_tokens = mean_written_tokens(other_results);
        let k = nearest_episode_count(other_tokens / tokens, results);
        let other_k = nearest_episode_count(tokens / other_tokens, other_results);

        let change = |(result, other): (&TaskResult, &TaskResult)| {
            Some(result.pass_at(k)? - other.pass_at(other_k)?)
        };
        let changes: Vec<f64> = results.iter().zip(other_results).filter_map(change).collect();
        if changes.is_empty() {
            return None;
        }
        Some(EqualTokens {
            checkpoint: other.checkpoint.clone(),
            k: [k, other_k],
            tokens: [tokens * k as f64, other_tokens * other_k as f64],
            pass_at_k: Estimate::of_differences(&changes),
        })
    }

    /// The scores on the sets at `indices`, minus `baseline`'s scores on its sets at
    /// `baseline_indices`, paired by task.
    fn difference(
        &self,
        indices: &[usize],
        baseline: &Self,
        baseline_indices: &[usize],
    ) -> Option<Difference> {
        let results = self.results_in(indices);
        let baseline_results = baseline.results_in(baseline_indices);
        let mut pairs = Vec::new();
        for (result, baseline_result) in results.into_iter().zip(baseline_results) {
            pairs.push((result.id.as_str(), result.task_score(), baseline_result.task_score()));
        }
        Difference::paired(&baseline.checkpoint, &pairs)
    }

    fn results_in(&self, set_indices: &[usize]) -> Vec<&TaskResult> {
        set_indices.iter().flat_map(|&index| &self.sets[index]).collect()
    }
}

/// The mean number of tokens that the model wrote in an episode.
fn mean_written_tokens(results: &[TaskResult]) -> f64 {
    let efforts: Vec<&Effort> = results.iter().flat_map(|result| &result.efforts).collect();
    let total: usize = efforts.iter().map(|effort| effort.written_tokens).sum();
    total as f64 / efforts.len().max(1) as f64
}

/// Rounds `wanted` to a number of episodes: at least one, and no more than a task has.
fn nearest_episode_count(wanted: f64, results: &[TaskResult]) -> usize {
    let available = results.iter().map(|result| result.efforts.len()).max().unwrap_or(0);
    (wanted.round() as usize).min(available).max(1)
}

impl Scores {
    fn of(results: &[&TaskResult]) -> Self {
        let official: Vec<f64> = results.iter().filter_map(|result| result.score).collect();
        let score = (!official.is_empty()).then(|| Estimate::of_scores(&official));
        let task_scores: Vec<TaskScore> =
            results.iter().map(|result| result.task_score()).collect();

        let mut passes_by_k: BTreeMap<usize, Vec<f64>> = BTreeMap::new();
        for (k, share) in results.iter().flat_map(|result| result.reported_passes()) {
            passes_by_k.entry(k).or_default().push(share);
        }
        let pass_at_1 = passes_by_k.get(&1).map(|shares| Estimate::of_scores(shares));
        let pass_at_k =
            passes_by_k.iter().map(|(k, shares)| (*k, Estimate::of_scores(shares).mean)).collect();

        let endings: Vec<&Ending> = results.iter().flat_map(|result| &result.endings).collect();
        let efforts: Vec<&Effort> = results.iter().flat_map(|result| &result.efforts).collect();
        let count_of = |wanted: Ending| endings.iter().filter(|ending| ***ending == wanted).count();
        let per_episode = |total: usize| total as f64 / endings.len().max(1) as f64;

        Self {
            score: score.map(|estimate| estimate.mean),
            score_interval: score.map(|estimate| [estimate.low, estimate.high]),
            pass_at_1: pass_at_1.map(|estimate| estimate.mean),
            pass_at_1_interval: pass_at_1.map(|estimate| [estimate.low, estimate.high]),
            pass_at_k,
            reward: TaskScore::mean_reward(&task_scores),
            tasks: results.len(),
            without_answers: results.len() - official.len(),
            solved: official.iter().filter(|score| **score == 1.0).count(),
            episodes: endings.len(),
            episode_tokens: per_episode(efforts.iter().map(|effort| effort.tokens).sum()),
            tool_calls: per_episode(efforts.iter().map(|effort| effort.tool_calls).sum()),
            forced: efforts.iter().filter(|effort| effort.was_forced).count(),
            fits_but_wrong: results.iter().map(|result| result.fits_but_wrong).sum(),
            out_of_tokens: count_of(Ending::OutOfTokens),
            out_of_calls: count_of(Ending::OutOfCalls),
            prompt_too_long: count_of(Ending::PromptTooLong),
            failed: results.iter().map(|result| result.failed).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use arc_data::puzzles::{Grid, Problem, Puzzle};
    use arc_envs::EnvTask;
    use arc_rewards::{Attempt, Choice};
    use arc_rollout::Ending;

    use super::{Scores, TaskResult};
    use crate::journal::Played;

    fn cell(colour: u8) -> Grid {
        Grid::from_fn(1, 1, |_, _| colour)
    }

    fn played(ending: Ending, attempt: Attempt) -> Played {
        Played {
            ending,
            attempt: Some(attempt),
            game: None,
            reward: None,
            has_passed: false,
            effort: Default::default(),
        }
    }

    /// An episode whose program fits the training pairs, and predicts these two test outputs.
    fn answered(first: u8, second: u8) -> Played {
        let predictions = vec![Some(cell(first)), Some(cell(second))];
        played(Ending::Answered, Attempt { train_fit: true, error: None, predictions })
    }

    #[test]
    fn a_task_that_could_not_be_played_counts_0_officially_and_is_left_out_of_pass_at_k() {
        let puzzle = Puzzle { train: Vec::new(), test_inputs: vec![cell(0); 2] };
        let cut_off = played(Ending::OutOfTokens, Attempt::without_program(&puzzle, "cut"));
        let problem = Problem { id: "t".into(), puzzle, answers: Some(vec![cell(1), cell(2)]) };
        let task = EnvTask::new(None, problem);

        // Four tasks with two samples each. Every answer gets one of the two outputs right.
        let samples = [
            [Some(answered(1, 0)), Some(answered(0, 2))],
            [Some(cut_off), None],
            [None, Some(answered(1, 1))],
            [None, None],
        ];
        let results = samples
            .map(|pair| TaskResult::of(&task, &pair.each_ref().map(Option::as_ref), Choice::First));
        let scores = Scores::of(&results.each_ref());

        assert_eq!(scores.score, Some(1.5 / 4.0));
        assert_eq!(scores.pass_at_1, Some(1.0 / 3.0));
        assert_eq!(scores.tasks, 4);
        assert_eq!(scores.solved, 1);
        assert_eq!(scores.failed, 4);
        assert_eq!(scores.fits_but_wrong, 3);
        assert_eq!(scores.out_of_tokens, 1);
    }
}
