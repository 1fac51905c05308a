//! A teacher that is a search, not a model. It plays through the real episode loop, and each of
//! its choices follows from a tool result, which the student will see too: a teacher that judged
//! the grids by eye would teach a small student to guess. Its wrong turns stay in the trace, as a
//! student that has seen only shortcuts never learns to recover.
//!
//! It first tries whole-grid hypotheses one at a time, and then searches chains of operations.
//! If the budget demands the answer before that, it guesses one of the hypotheses that are left.

use arc_data::puzzles::Puzzle;
use arc_data::traces::{Message, ToolCall, Turn};
use arc_rollout::Segment;
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::Map;

use crate::puzzles::search::chains::{self, Round};
use crate::puzzles::search::hypotheses::{Hypothesis, candidates};

const FIRST_CELL: &str = "import numpy as np\n\
    pairs = [(np.array(p['input']), np.array(p['output'])) for p in puzzle['train']]\n\
    fits = lambda f: all(np.array_equal(f(a), b) for a, b in pairs)\n\
    {b.size / a.size for a, b in pairs}";

const FITS: &str = "It fits.";

pub(crate) struct Search<'a> {
    puzzle: &'a Puzzle,
    seed: u64,
    untried: std::vec::IntoIter<Hypothesis>,
    rounds: std::vec::IntoIter<Round>,
    asked: Question,
}

/// What the last cell was to find out.
enum Question {
    Growth,
    Fits(Hypothesis),
    Chain,
}

impl<'a> Search<'a> {
    pub(crate) fn new(puzzle: &'a Puzzle, seed: u64) -> Self {
        Self {
            puzzle,
            seed,
            untried: Vec::new().into_iter(),
            rounds: chains::rounds().into_iter(),
            asked: Question::Growth,
        }
    }

    pub(crate) fn next_turn(&mut self, segment: &Segment) -> Turn {
        let Some(Message::Tool(result)) = segment.conversation.messages.last() else {
            return run("Compare the areas.".to_owned(), FIRST_CELL);
        };
        let printed = result.content.lines().next().unwrap_or("");
        let remark = match &self.asked {
            Question::Growth => {
                let (remark, hypotheses) = candidates(printed, &self.puzzle.train);
                self.untried = hypotheses.into_iter();
                remark
            }
            Question::Fits(tried) if printed == "True" => {
                return answer(FITS, "", &tried.expression);
            }
            Question::Fits(_) => "No.",
            Question::Chain => match chains::program(printed) {
                Some((definitions, expression)) => return answer(FITS, &definitions, &expression),
                None => "None of them.",
            },
        };
        if segment.is_forced {
            let guess = self.untried.as_slice().choose(&mut ChaCha8Rng::seed_from_u64(self.seed));
            return guess.map_or_else(give_up, |Hypothesis { idea, expression }| {
                answer(&format!("{remark} Guess {idea}."), "", expression)
            });
        }
        if let Some(next) = self.untried.next() {
            let code = format!("fits(lambda g: {})", next.expression);
            let turn = run(format!("{remark} Try {}.", next.idea), &code);
            self.asked = Question::Fits(next);
            return turn;
        }
        self.asked = Question::Chain;
        let search = |Round { idea, cell }| run(format!("{remark} {idea}"), cell);
        self.rounds.next().map_or_else(give_up, search)
    }
}

fn give_up() -> Turn {
    let reasoning = "No operation that I have tried fits.".to_owned();
    Turn { reasoning, content: "I found no rule.".to_owned(), calls: Vec::new() }
}

fn run(reasoning: String, code: &str) -> Turn {
    let arguments = Map::from_iter([("code".to_owned(), code.into())]);
    let calls = vec![ToolCall { name: "python".to_owned(), arguments }];
    Turn { reasoning, content: String::new(), calls }
}

fn answer(reasoning: &str, definitions: &str, expression: &str) -> Turn {
    let content = format!(
        "```python\nimport numpy as np\n{definitions}\
         def transform(grid):\n    g = np.array(grid)\n    return {expression}\n```"
    );
    Turn { reasoning: reasoning.to_owned(), content, calls: Vec::new() }
}
