//! From episodes to the figures that are reported.

use std::collections::BTreeMap;

use arc_envs::{EnvTask, fingerprint};
use arc_rewards::Estimate;
use arc_rollout::Ending;
use arc_runfolder::{Difference, FORMAT_VERSION, TaskScore};
use arc_settings::EvalSettings;
use serde_json::{Value, json};

use super::report::{EqualTokens, Evaluation, Scores, SetScores};
use super::sets::Set;
use super::task_result::TaskResult;
use crate::journal::{Effort, Episodes};

/// How a checkpoint did on each task of each set.
pub(super) struct TaskResults {
    checkpoint: String,
    pub(super) sets: Vec<Vec<TaskResult>>,
}

impl TaskResults {
    pub(super) fn of(
        checkpoint: &str,
        sets: &[Set],
        episodes: &Episodes,
        settings: &EvalSettings,
    ) -> Self {
        let result = |(task, key): (&EnvTask, &String)| {
            let played: Vec<_> =
                (0..settings.samples).map(|sample| episodes.get(key, sample)).collect();
            TaskResult::of(task, &played, settings.attempts)
        };
        let sets = sets.iter().map(|set| set.tasks.iter().zip(&set.keys).map(result).collect());
        Self { checkpoint: checkpoint.to_owned(), sets: sets.collect() }
    }

    pub(super) fn summarise(
        &self,
        sets: &[Set],
        trained_on: &[usize],
        previous: Option<&Self>,
    ) -> Evaluation {
        let versus = |places: &[usize]| self.minus(places, previous?, places);
        let of_set = |(place, set): (usize, &Set)| SetScores {
            label: set.label.clone(),
            fingerprint: fingerprint(&set.tasks),
            max_calls: set.rules.max_calls,
            trained_on: trained_on.get(place).copied().unwrap_or(0),
            scores: Scores::of(&self.results(&[place])),
            versus: versus(&[place]),
            versus_originals: set.copy_of.and_then(|of| self.minus(&[place], self, &[of])),
            at_equal_tokens: set
                .copy_of
                .filter(|_| set.rules.is_single_pass)
                .and_then(|of| self.at_equal_tokens(place, self, of)),
            strategies: Vec::new(),
        };
        let originals: Vec<usize> =
            (0..sets.len()).filter(|&place| sets[place].copy_of.is_none()).collect();
        Evaluation {
            checkpoint: self.checkpoint.clone(),
            scores: Scores::of(&self.results(&originals)),
            complete: self.sets.iter().flatten().all(|result| result.failed == 0),
            versus: versus(&originals),
            sets: sets.iter().enumerate().map(of_set).collect(),
            format_version: FORMAT_VERSION,
        }
    }

    pub(super) fn by_task(&self, set: usize) -> Value {
        let results = self.sets[set].iter();
        results.map(|result| (result.id.clone(), json!(result.task_score()))).collect()
    }

    /// Its set at `place`, minus that of `other` at `theirs`.
    pub(super) fn at_equal_tokens(
        &self,
        place: usize,
        other: &Self,
        theirs: usize,
    ) -> Option<EqualTokens> {
        let sides = [&self.sets[place], &other.sets[theirs]];
        let tokens = sides.map(|results| {
            let efforts = || results.iter().flat_map(|result| &result.efforts);
            efforts().map(|effort| effort.written_tokens).sum::<usize>() as f64
                / efforts().count().max(1) as f64
        });
        let k = [0, 1].map(|side| {
            let most = sides[side].iter().map(|result| result.efforts.len()).max().unwrap_or(0);
            ((tokens[1 - side] / tokens[side]).round() as usize).min(most).max(1)
        });
        let pairs = sides[0].iter().zip(sides[1]);
        let changes: Vec<f64> = pairs
            .filter_map(|(own, other)| Some(own.pass_at(k[0])? - other.pass_at(k[1])?))
            .collect();
        (!changes.is_empty()).then(|| EqualTokens {
            checkpoint: other.checkpoint.clone(),
            k,
            tokens: [0, 1].map(|side| tokens[side] * k[side] as f64),
            pass_at_k: Estimate::of_differences(&changes),
        })
    }

    /// Its sets at `places`, minus those of `before` at `theirs`.
    fn minus(&self, places: &[usize], before: &Self, theirs: &[usize]) -> Option<Difference> {
        let pairs = self.results(places).into_iter().zip(before.results(theirs));
        let pairs =
            pairs.map(|(after, before)| (&after.id[..], after.task_score(), before.task_score()));
        Difference::paired(&before.checkpoint, &Vec::from_iter(pairs))
    }

    fn results(&self, sets: &[usize]) -> Vec<&TaskResult> {
        sets.iter().flat_map(|&place| &self.sets[place]).collect()
    }
}

impl Scores {
    fn of(results: &[&TaskResult]) -> Self {
        let official: Vec<f64> = results.iter().filter_map(|result| result.score).collect();
        let mut passes: BTreeMap<usize, Vec<f64>> = BTreeMap::new();
        for (k, share) in results.iter().flat_map(|result| result.reported_passes()) {
            passes.entry(k).or_default().push(share);
        }
        let tasks: Vec<TaskScore> = results.iter().map(|result| result.task_score()).collect();
        let score = (!official.is_empty()).then(|| Estimate::of_scores(&official));
        let pass_at_1 = passes.get(&1).map(|shares| Estimate::of_scores(shares));
        let endings = || results.iter().flat_map(|result| &result.endings);
        let total = |of: fn(&Effort) -> usize| {
            results.iter().flat_map(|r| &r.efforts).map(of).sum::<usize>()
        };
        let episodes = endings().count();
        let ended = |how| endings().filter(|ending| **ending == how).count();
        Self {
            score: score.map(|estimate| estimate.mean),
            score_interval: score.map(|estimate| [estimate.low, estimate.high]),
            pass_at_1: pass_at_1.map(|estimate| estimate.mean),
            pass_at_1_interval: pass_at_1.map(|estimate| [estimate.low, estimate.high]),
            pass_at_k: passes.iter().map(|(k, all)| (*k, Estimate::of_scores(all).mean)).collect(),
            reward: TaskScore::mean_reward(&tasks),
            tasks: results.len(),
            without_answers: results.len() - official.len(),
            solved: official.iter().filter(|score| **score == 1.0).count(),
            episodes,
            episode_tokens: total(|effort| effort.tokens) as f64 / episodes.max(1) as f64,
            tool_calls: total(|effort| effort.tool_calls) as f64 / episodes.max(1) as f64,
            forced: total(|effort| effort.was_forced.into()),
            fits_but_wrong: results.iter().map(|result| result.fits_but_wrong).sum(),
            out_of_tokens: ended(Ending::OutOfTokens),
            out_of_calls: ended(Ending::OutOfCalls),
            prompt_too_long: ended(Ending::PromptTooLong),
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

    #[test]
    fn a_task_that_we_failed_to_play_counts_0_officially_and_is_left_out_of_pass_at_k() {
        let cell = |colour| Grid::from_fn(1, 1, |_, _| colour);
        let puzzle = Puzzle { train: Vec::new(), test_inputs: vec![cell(0); 2] };
        let task = Problem { id: "t".into(), puzzle, answers: Some(vec![cell(1), cell(2)]) };
        let played = |ending, attempt| Played {
            ending,
            attempt: Some(attempt),
            game: None,
            reward: None,
            has_passed: false,
            effort: Default::default(),
        };
        let half_right = |a, b| {
            let attempt = Attempt {
                train_fit: true,
                error: None,
                predictions: vec![Some(cell(a)), Some(cell(b))],
            };
            Some(played(Ending::Answered, attempt))
        };
        let cut = played(Ending::OutOfTokens, Attempt::without_program(&task.puzzle, "cut"));
        let task = EnvTask::new(None, task);
        let samples = [
            [half_right(1, 0), half_right(0, 2)],
            [Some(cut), None],
            [None, half_right(1, 1)],
            [None, None],
        ];
        let results = samples
            .map(|pair| TaskResult::of(&task, &pair.each_ref().map(Option::as_ref), Choice::First));
        let scores = Scores::of(&results.each_ref());
        assert_eq!((scores.score, scores.pass_at_1), (Some(1.5 / 4.0), Some(1.0 / 3.0)));
        assert_eq!((scores.tasks, scores.solved, scores.failed), (4, 1, 4));
        assert_eq!((scores.fits_but_wrong, scores.out_of_tokens), (3, 1));
    }
}
