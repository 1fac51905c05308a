//! A teacher that is a search, not a model. It plays through the real episode loop, and learns
//! whether a hypothesis fits only from the tool's answer. Its wrong turns stay in the trace:
//! a student that has seen only shortcuts never learns to recover.

use anyhow::Result;
use arc_puzzles::Puzzle;
use arc_rollout::{Player, Policy, Reply, Transcript};
use arc_traces::{Message, ToolCall, Turn};
use serde_json::Map;

use crate::hypotheses::{Hypothesis, candidates, observe};

const DEFINE_FITS: &str = "import numpy as np\n\
    fits = lambda f: all(np.array_equal(f(np.array(p['input'])), p['output']) for p in puzzle['train'])\n";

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

    fn begin<'a>(&'a self, puzzle: &'a Puzzle, _seed: u64) -> Result<Box<dyn Player + 'a>> {
        let untried = candidates(&puzzle.train).into_iter();
        Ok(Box::new(Search { observation: observe(&puzzle.train), untried, on_trial: None }))
    }
}

struct Search {
    observation: Option<&'static str>,
    untried: std::vec::IntoIter<Hypothesis>,
    on_trial: Option<Hypothesis>,
}

impl Player for Search {
    fn reply(&mut self, transcript: &Transcript, _max_tokens: usize) -> Result<Reply> {
        let result = match transcript.conversation.messages.last() {
            Some(Message::Tool(result)) => result.content.as_str(),
            _ => "",
        };
        let turn = match (self.on_trial.take(), self.untried.next()) {
            (Some(tried), _) if result.lines().next() == Some("True") => answer(&tried),
            (Some(_), Some(next)) => self.try_out("No.", "", next),
            (None, Some(first)) => {
                self.try_out(self.observation.unwrap_or_default(), DEFINE_FITS, first)
            }
            (_, None) => Turn {
                reasoning: "No operation that I know fits.".to_owned(),
                content: "I found no rule.".to_owned(),
                calls: Vec::new(),
            },
        };
        Ok(Reply::Written(turn))
    }
}

impl Search {
    fn try_out(&mut self, remark: &str, setup: &str, hypothesis: Hypothesis) -> Turn {
        let reasoning = format!("{remark} Try {}.", hypothesis.idea);
        let code = format!("{setup}fits(lambda g: {})", hypothesis.expression);
        self.on_trial = Some(hypothesis);
        let arguments = Map::from_iter([("code".to_owned(), code.into())]);
        let calls = vec![ToolCall { name: "python".to_owned(), arguments }];
        Turn { reasoning, content: String::new(), calls }
    }
}

fn answer(hypothesis: &Hypothesis) -> Turn {
    let content = format!(
        "```python\nimport numpy as np\ndef transform(grid):\n    g = np.array(grid)\n    return {}\n```",
        hypothesis.expression
    );
    Turn { reasoning: "It fits.".to_owned(), content, calls: Vec::new() }
}
