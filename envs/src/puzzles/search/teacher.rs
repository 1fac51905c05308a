//! A teacher that searches for a puzzle's rule, without a model.
//!
//! The teacher plays through the real episode loop. Each of its choices follows from a tool result
//! that the student will also see, because a teacher that judged the grids by eye would teach a
//! small student to guess. Its wrong turns stay in the trace, because a student that has seen only
//! direct solutions never learns to recover.
//!
//! The teacher first tests hypotheses about the whole grid, one at a time, and then searches chains
//! of operations. If the budget forces an answer early, it guesses one of the untested hypotheses.

use std::vec::IntoIter;

use arc_data::puzzles::Puzzle;
use arc_data::traces::{Message, ToolCall, Turn};
use arc_rollout::Segment;
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::Map;

use crate::puzzles::search::chains::{self, Round};
use crate::puzzles::search::hypotheses::{Hypothesis, candidates};

/// Defines `pairs` and `fits` for the later cells, and prints the ratios of output area to input
/// area.
const FIRST_CELL: &str = "import numpy as np\n\
    pairs = [(np.array(p['input']), np.array(p['output'])) for p in puzzle['train']]\n\
    fits = lambda f: all(np.array_equal(f(a), b) for a, b in pairs)\n\
    {b.size / a.size for a, b in pairs}";

const FITS: &str = "It fits.";

/// The teacher's state during one episode.
pub(crate) struct Search<'a> {
    puzzle: &'a Puzzle,
    seed: u64,
    untested_hypotheses: IntoIter<Hypothesis>,
    remaining_rounds: IntoIter<Round>,
    last_question: Question,
}

/// What a cell is meant to find out.
enum Question {
    /// How does the area of an output compare with that of its input?
    AreaRatios,
    /// Does this hypothesis fit the examples?
    Fits(Hypothesis),
    /// Which chain of operations fits the examples, if any?
    Chain,
}

impl<'a> Search<'a> {
    pub(crate) fn new(puzzle: &'a Puzzle, seed: u64) -> Self {
        Self {
            puzzle,
            seed,
            untested_hypotheses: Vec::new().into_iter(),
            remaining_rounds: chains::rounds().into_iter(),
            last_question: Question::AreaRatios,
        }
    }

    /// Reads the result of the previous cell, and then answers or runs another cell.
    pub(crate) fn next_turn(&mut self, segment: &Segment) -> Turn {
        let Some(Message::Tool(result)) = segment.conversation.messages.last() else {
            return run_cell("Compare the areas.".to_owned(), FIRST_CELL);
        };
        let printed = result.content.lines().next().unwrap_or("");

        let remark = match &self.last_question {
            Question::AreaRatios => {
                let (remark, hypotheses) = candidates(printed, &self.puzzle.train);
                self.untested_hypotheses = hypotheses.into_iter();
                remark
            }
            Question::Fits(hypothesis) if printed == "True" => {
                return answer(FITS, "", &hypothesis.expression);
            }
            Question::Fits(_) => "No.",
            Question::Chain => match chains::code_for(printed) {
                Some(code) => return answer(FITS, &code.definitions, &code.expression),
                None => "None of them.",
            },
        };

        if segment.is_forced { self.guess(remark) } else { self.ask_next_question(remark) }
    }

    /// Answers with a random untested hypothesis. `remark` is the comment on the previous result.
    fn guess(&self, remark: &str) -> Turn {
        let mut rng = ChaCha8Rng::seed_from_u64(self.seed);
        match self.untested_hypotheses.as_slice().choose(&mut rng) {
            Some(Hypothesis { idea, expression }) => {
                answer(&format!("{remark} Guess {idea}."), "", expression)
            }
            None => give_up(),
        }
    }

    /// Tests the next hypothesis, or else runs the next round of the search for a chain.
    fn ask_next_question(&mut self, remark: &str) -> Turn {
        if let Some(hypothesis) = self.untested_hypotheses.next() {
            let code = format!("fits(lambda g: {})", hypothesis.expression);
            let turn = run_cell(format!("{remark} Try {}.", hypothesis.idea), &code);
            self.last_question = Question::Fits(hypothesis);
            return turn;
        }

        self.last_question = Question::Chain;
        match self.remaining_rounds.next() {
            Some(Round { idea, cell }) => run_cell(format!("{remark} {idea}"), cell),
            None => give_up(),
        }
    }
}

fn give_up() -> Turn {
    let reasoning = "No operation that I have tried fits.".to_owned();
    Turn { reasoning, content: "I found no rule.".to_owned(), calls: Vec::new() }
}

fn run_cell(reasoning: String, code: &str) -> Turn {
    let arguments = Map::from_iter([("code".to_owned(), code.into())]);
    let calls = vec![ToolCall { name: "python".to_owned(), arguments }];
    Turn { reasoning, content: String::new(), calls }
}

/// The final turn: a program whose `transform` returns `expression`.
fn answer(reasoning: &str, definitions: &str, expression: &str) -> Turn {
    let content = format!(
        "```python\nimport numpy as np\n{definitions}\
         def transform(grid):\n    g = np.array(grid)\n    return {expression}\n```"
    );
    Turn { reasoning: reasoning.to_owned(), content, calls: Vec::new() }
}
