//! Chooses the two grids to submit for each test input, from the predictions of a task's episodes.
//! The choice never sees the test outputs.

use std::cmp::Reverse;

use arc_data::puzzles::Grid;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::attempt::Attempt;
use crate::score::ATTEMPTS;

/// The grids submitted for one task, indexed as `[official attempt][test input]`.
pub type Guesses = [Vec<Option<Grid>>; ATTEMPTS];

/// How the official attempts are taken from a task's episodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    /// The grids of the first two episodes.
    #[default]
    First,
    /// Majority vote for each test input: the two grids with the most votes from programs that fit
    /// the training pairs. Ties are broken by the other programs' votes, and then by episode order.
    Vote,
}

impl Choice {
    /// The grids to submit for a task with `inputs` test inputs.
    pub fn choose(self, attempts: &[&Attempt], inputs: usize) -> Guesses {
        let mut guesses = Guesses::default();
        for input in 0..inputs {
            let ranking = self.rank(attempts, input);
            for (rank, grids) in guesses.iter_mut().enumerate() {
                let grid = ranking.get(rank).copied().flatten();
                grids.push(grid.cloned());
            }
        }
        guesses
    }

    /// The predictions for one test input, best first.
    fn rank<'a>(self, attempts: &[&'a Attempt], input: usize) -> Vec<Option<&'a Grid>> {
        match self {
            Self::First => attempts.iter().map(|attempt| prediction(attempt, input)).collect(),
            Self::Vote => {
                let candidates = count_votes(attempts, input);
                candidates.iter().map(|candidate| Some(candidate.grid)).collect()
            }
        }
    }
}

/// How many programs that fit the training pairs agree on the leading grid. With several test
/// inputs, this is the lowest count among them.
pub fn agreement(attempts: &[&Attempt], inputs: usize) -> usize {
    let leading_votes =
        |input| count_votes(attempts, input).first().map_or(0, |leader| leader.fitting_votes);
    (0..inputs).map(leading_votes).min().unwrap_or(0)
}

struct Candidate<'a> {
    grid: &'a Grid,
    /// The votes of programs that fit the training pairs.
    fitting_votes: usize,
    all_votes: usize,
}

/// Each distinct grid predicted for one test input, best first.
fn count_votes<'a>(attempts: &[&'a Attempt], input: usize) -> Vec<Candidate<'a>> {
    let mut candidates: Vec<Candidate> = Vec::new();
    for attempt in attempts {
        let Some(grid) = prediction(attempt, input) else { continue };
        let fitting_votes = usize::from(attempt.train_fit);
        match candidates.iter_mut().find(|candidate| candidate.grid == grid) {
            Some(candidate) => {
                candidate.fitting_votes += fitting_votes;
                candidate.all_votes += 1;
            }
            None => candidates.push(Candidate { grid, fitting_votes, all_votes: 1 }),
        }
    }

    // The sort is stable, so the earlier episode wins a tie.
    candidates.sort_by_key(|candidate| Reverse((candidate.fitting_votes, candidate.all_votes)));
    candidates
}

fn prediction(attempt: &Attempt, input: usize) -> Option<&Grid> {
    attempt.predictions.get(input)?.as_ref()
}

#[cfg(test)]
mod tests {
    use arc_data::puzzles::Grid;

    use super::{Attempt, Choice, agreement};

    /// An attempt that predicts a one-cell grid for each test input. The colour 0 means no grid.
    fn attempt(colours: &[u8], train_fit: bool) -> Attempt {
        let grid = |&colour: &u8| (colour > 0).then(|| Grid::from_fn(1, 1, |_, _| colour));
        Attempt { train_fit, error: None, predictions: colours.iter().map(grid).collect() }
    }

    /// The two chosen colours. Each vote is a colour, and whether its program fits the training
    /// pairs.
    fn chosen(choice: Choice, votes: &[(u8, bool)]) -> [u8; 2] {
        let attempts: Vec<Attempt> =
            votes.iter().map(|&(colour, train_fit)| attempt(&[colour], train_fit)).collect();
        let guesses = choice.choose(&attempts.iter().collect::<Vec<_>>(), 1);
        guesses.map(|grids| grids[0].as_ref().map_or(0, |grid| grid.at(0, 0)))
    }

    #[test]
    fn programs_that_fit_outvote_any_number_that_do_not() {
        let votes =
            [(0, true), (1, false), (1, false), (1, false), (2, true), (3, true), (3, true)];
        assert_eq!(chosen(Choice::Vote, &votes), [3, 2]);
        assert_eq!(chosen(Choice::Vote, &votes[..5]), [2, 1]);
        assert_eq!(chosen(Choice::Vote, &votes[..4]), [1, 0]);
        assert_eq!(chosen(Choice::Vote, &[(5, true), (4, true), (6, true)]), [5, 4]);
        assert_eq!(chosen(Choice::First, &votes), [0, 1]);
    }

    #[test]
    fn agreement_needs_programs_that_fit_at_every_test_input() {
        let leader = attempt(&[1, 2], true);
        let rival = attempt(&[1, 3], true);
        let partial = attempt(&[1, 0], true);
        let unfit = attempt(&[1, 2], false);
        assert_eq!(agreement(&[&leader, &rival, &partial, &partial, &unfit], 2), 1);
        assert_eq!(agreement(&[&leader, &rival, &leader], 2), 2);
        assert_eq!(agreement(&[&partial, &partial, &unfit, &unfit], 2), 0);
    }
}
