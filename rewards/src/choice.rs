//! Which grids are submitted. This never sees the answers.

use std::cmp::Reverse;

use arc_puzzles::Grid;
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
                Self::Vote => by_votes(grids.zip(attempts.iter().map(|attempt| attempt.train_fit))),
            }
        };
        let rankings: Vec<_> = (0..inputs).map(ranked).collect();
        std::array::from_fn(|rank| {
            rankings.iter().map(|grids| grids.get(rank).copied().flatten().cloned()).collect()
        })
    }
}

fn by_votes<'a>(votes: impl Iterator<Item = (Option<&'a Grid>, bool)>) -> Vec<Option<&'a Grid>> {
    let mut tally: Vec<(Option<&Grid>, usize, usize)> = Vec::new();
    for (grid, fits) in votes.filter(|(grid, _)| grid.is_some()) {
        match tally.iter_mut().find(|(known, ..)| *known == grid) {
            Some((_, fitting, all)) => (*fitting, *all) = (*fitting + usize::from(fits), *all + 1),
            None => tally.push((grid, usize::from(fits), 1)),
        }
    }
    tally.sort_by_key(|&(_, fitting, all)| Reverse((fitting, all)));
    tally.into_iter().map(|(grid, ..)| grid).collect()
}

#[cfg(test)]
mod tests {
    use arc_puzzles::Grid;

    use super::{Attempt, Choice};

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
}
