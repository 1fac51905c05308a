//! Checks that a generated puzzle is fair: its training pairs must determine its test output.

use arc_data::puzzles::{Grid, Pair};

use crate::puzzles::generators::families::{Family, Rule};

/// A puzzle is fair if every output differs from its input, the test input is new, and no built-in
/// family explains the training pairs with a different test output. A family of a higher grade than
/// the puzzle's is ignored, because it is the more complicated explanation.
pub(super) fn is_fair(train: &[Pair], test: &Pair, family: &Family) -> bool {
    let mut rivals = Family::ALL.iter().filter(|rival| rival.grade <= family.grade);
    train.iter().chain([test]).all(|pair| pair.input != pair.output)
        && train.iter().all(|pair| pair.input != test.input)
        && !rivals.any(|rival| causes_doubt(rival, train, test, family))
}

/// Whether the rule of `rival` makes the test output of a puzzle from `family` uncertain.
fn causes_doubt(rival: &Family, train: &[Pair], test: &Pair, family: &Family) -> bool {
    match rival.rule {
        Rule::Fixed(rule) => {
            let is_square = |pair: &Pair| pair.input.height() == pair.input.width();
            let is_applicable = !rival.needs_squares() || train.iter().chain([test]).all(is_square);
            is_applicable && is_misleading(|grid| Some(rule(grid)), train, test)
        }
        Rule::Scene(_, transform) => {
            (1..10).any(|ink| is_misleading(|grid| transform(grid, ink), train, test))
        }
        // The training pairs must show what each colour of the test input becomes.
        Rule::Recolour if rival.name == family.name => {
            let is_shown = |colour| train.iter().any(|pair| pair.input.cells().contains(colour));
            !test.input.cells().iter().all(is_shown)
        }
        // A harder puzzle must not look like a mere replacement of colours.
        Rule::Recolour => rival.grade < family.grade && is_recolouring(train),
    }
}

/// Whether a rule reproduces every training pair, and yet gives a wrong test output.
fn is_misleading(rule: impl Fn(&Grid) -> Option<Grid>, train: &[Pair], test: &Pair) -> bool {
    train.iter().all(|pair| rule(&pair.input).as_ref() == Some(&pair.output))
        && rule(&test.input).is_some_and(|output| output != test.output)
}

/// Whether one table of colours turns every input into its output.
fn is_recolouring(pairs: &[Pair]) -> bool {
    let mut table = [None; 10];
    for Pair { input, output } in pairs {
        if input.height() != output.height() || input.width() != output.width() {
            return false;
        }
        for (&old, &new) in input.cells().iter().zip(output.cells()) {
            let expected = *table[usize::from(old)].get_or_insert(new);
            if new != expected {
                return false;
            }
        }
    }
    true
}
