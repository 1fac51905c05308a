//! A teacher that is a search, not a model. It plays through the real episode loop, and each of
//! its choices follows from a tool result, which the student will see too: a teacher that judged
//! the grids by eye would teach a small student to guess. Its wrong turns stay in the trace, as a
//! student that has seen only shortcuts never learns to recover.

use anyhow::Result;
use arc_puzzles::Puzzle;
use arc_rollout::{Game, Player, Policy, Reply, Transcript};
use arc_traces::{Message, ToolCall, Turn};
use serde_json::Map;

use crate::hypotheses::{Hypothesis, candidates};

const FIRST_CELL: &str = "import numpy as np\n\
    pairs = [(np.array(p['input']), np.array(p['output'])) for p in puzzle['train']]\n\
    fits = lambda f: all(np.array_equal(f(a), b) for a, b in pairs)\n\
    {b.size / a.size for a, b in pairs}";

/// The teacher for `teacher.api = "search"`.
pub struct SearchTeacher;

impl SearchTeacher {
    /// The `teacher` of its traces.
    pub const NAME: &str = "search";
}

impl Policy for SearchTeacher {
    fn concurrency(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    fn begin<'a>(&'a self, game: &Game<'a>) -> Result<Box<dyn Player + 'a>> {
        Ok(Box::new(Search {
            puzzle: game.puzzle,
            untried: Vec::new().into_iter(),
            on_trial: None,
        }))
    }
}

struct Search<'a> {
    puzzle: &'a Puzzle,
    untried: std::vec::IntoIter<Hypothesis>,
    on_trial: Option<Hypothesis>,
}

impl Player for Search<'_> {
    fn reply(&mut self, transcript: &Transcript, _max_tokens: usize) -> Result<Reply> {
        Ok(Reply::Written { turn: self.next_turn(transcript), was_cut: false })
    }
}

impl Search<'_> {
    fn next_turn(&mut self, transcript: &Transcript) -> Turn {
        let Some(Message::Tool(result)) = transcript.conversation.messages.last() else {
            return run("Compare the areas.".to_owned(), FIRST_CELL);
        };
        let remark = match (self.on_trial.take(), result.content.lines().next().unwrap_or("")) {
            (Some(tried), "True") => return answer(&tried),
            (Some(_), _) => "No.",
            (None, growth) => {
                let (remark, hypotheses) = candidates(growth, &self.puzzle.train);
                self.untried = hypotheses.into_iter();
                remark
            }
        };
        self.on_trial = self.untried.next();
        match &self.on_trial {
            Some(Hypothesis { idea, expression }) => {
                run(format!("{remark} Try {idea}."), &format!("fits(lambda g: {expression})"))
            }
            None => Turn {
                reasoning: "No operation that I know fits.".to_owned(),
                content: "I found no rule.".to_owned(),
                calls: Vec::new(),
            },
        }
    }
}

fn run(reasoning: String, code: &str) -> Turn {
    let arguments = Map::from_iter([("code".to_owned(), code.into())]);
    let calls = vec![ToolCall { name: "python".to_owned(), arguments }];
    Turn { reasoning, content: String::new(), calls }
}

fn answer(hypothesis: &Hypothesis) -> Turn {
    let content = format!(
        "```python\nimport numpy as np\n\
         def transform(grid):\n    g = np.array(grid)\n    return {}\n```",
        hypothesis.expression
    );
    Turn { reasoning: "It fits.".to_owned(), content, calls: Vec::new() }
}
