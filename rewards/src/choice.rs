//! Which grids are submitted. This never sees the answers.

use std::cmp::Reverse;

use arc_data::puzzles::Grid;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::attempt::Attempt;
use crate::score::ATTEMPTS;

/// What is handed in for a task: each official attempt has a grid, or none, for each test input.
pub type Guesses = [Vec<Option<Grid>>; ATTEMPTS];

/// How the official attempts are taken from a task's episodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    /// Those of the first two episodes.
    #[default]
    First,
    /// For each test input, the two grids that most programs which fit the training pairs give.
    /// The votes of the other programs, and then the order of the episodes, break ties.
    Vote,
}

impl Choice {
    /// Chooses for a task with `inputs` test inputs.
    pub fn choose(self, attempts: &[&Attempt], inputs: usize) -> Guesses {
        let ranked = |input: usize| -> Vec<Option<&Grid>> {
            let grids = attempts.iter().map(|attempt| attempt.predictions.get(input)?.as_ref());
            match self {
                Self::First => grids.collect(),
                Self::Vote => {
                    tally(attempts, input).into_iter().map(|(grid, ..)| Some(grid)).collect()
                }
            }
        };
        let rankings: Vec<_> = (0..inputs).map(ranked).collect();
        std::array::from_fn(|rank| {
            rankings.iter().map(|grids| grids.get(rank).copied().flatten().cloned()).collect()
        })
    }
}

/// How many programs that fit the training pairs give the leading grid, at the test input where
/// they are fewest.
pub fn agreement(attempts: &[&Attempt], inputs: usize) -> usize {
    let leading = |input| tally(attempts, input).first().map_or(0, |(_, fitting, _)| *fitting);
    (0..inputs).map(leading).min().unwrap_or(0)
}

/// Each grid for that input, with the votes of fitting programs and of all. The best is first.
fn tally<'a>(attempts: &[&'a Attempt], input: usize) -> Vec<(&'a Grid, usize, usize)> {
    let mut tally: Vec<(&Grid, usize, usize)> = Vec::new();
    for attempt in attempts {
        let Some(Some(grid)) = attempt.predictions.get(input) else { continue };
        let fits = usize::from(attempt.train_fit);
        match tally.iter_mut().find(|(known, ..)| *known == grid) {
            Some((_, fitting, all)) => (*fitting, *all) = (*fitting + fits, *all + 1),
            None => tally.push((grid, fits, 1)),
        }
    }
    tally.sort_by_key(|&(_, fitting, all)| Reverse((fitting, all)));
    tally
}

#[cfg(test)]
mod tests {
    use arc_data::puzzles::Grid;

    use super::{Attempt, Choice, agreement};

    /// Each vote is a colour, with 0 for no grid, and whether its program fits.
    fn chosen(choice: Choice, votes: &[(u8, bool)]) -> [u8; 2] {
        let attempt = |&(colour, train_fit): &(u8, bool)| {
            let grid = (colour > 0).then(|| Grid::from_fn(1, 1, |_, _| colour));
            Attempt { train_fit, error: None, predictions: vec![grid] }
        };
        let attempts: Vec<Attempt> = votes.iter().map(attempt).collect();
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
        let attempt = |colours: [u8; 2], train_fit| {
            let grid = |colour| (colour > 0).then(|| Grid::from_fn(1, 1, |_, _| colour));
            Attempt { train_fit, error: None, predictions: colours.map(grid).into() }
        };
        let [a, b, c] = [[1, 2], [1, 3], [1, 0]].map(|colours| attempt(colours, true));
        let unfit = attempt([1, 2], false);
        assert_eq!(agreement(&[&a, &b, &c, &c, &unfit], 2), 1);
        assert_eq!(agreement(&[&a, &b, &a], 2), 2);
        assert_eq!(agreement(&[&c, &c, &unfit, &unfit], 2), 0);
    }
}
