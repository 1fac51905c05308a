//! The [`Env`] of a puzzle. The sandbox gets only the `Puzzle`, which has no answers.

use anyhow::Result;
use arc_data::puzzles::{Problem, picture};
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_rewards::{Attempt, misfit, puzzle_variables};
use arc_rollout::{Ending, Env, EnvBuilder, EnvStart, Outcome, Segment, Trajectory};
use arc_sandbox::{Sandbox, Start};
use serde::Deserialize;
use serde_json::{Value, json};

use super::search::Search;
use super::tools::{Tools, submitted};
use super::wording::{demand_for_answer, rejection_message};
use crate::harness::{Answer, Harness};

/// Makes an environment for each episode of one puzzle.
pub struct PuzzleEnvBuilder<'a> {
    pub(super) problem: Problem,
    pub(super) harness: Harness,
    pub(super) sandbox: &'a Sandbox,
}

struct PuzzleEnv<'a> {
    task: &'a PuzzleEnvBuilder<'a>,
    tools: Tools<'a>,
    seed: u64,
    /// The built-in teacher, from its first turn on.
    search: Option<Search<'a>>,
}

/// The graded answer of a puzzle's episode. Fails for an episode of another kind of task.
pub fn attempt_of(episode: &Trajectory) -> Result<Attempt> {
    Ok(Attempt::deserialize(episode.outcome.info.get("attempt").unwrap_or(&Value::Null))?)
}

impl EnvBuilder for PuzzleEnvBuilder<'_> {
    fn id(&self) -> &str {
        &self.problem.id
    }

    fn build(&self, EnvStart { seed, .. }: EnvStart) -> Box<dyn Env + '_> {
        let puzzle = &self.problem.puzzle;
        let start = Start { variables: puzzle_variables(puzzle), seed, ..Start::default() };
        let tools = Tools::new(&self.harness, self.sandbox, start, self.answers());
        Box::new(PuzzleEnv { task: self, tools, seed, search: None })
    }

    fn to_json(&self) -> Value {
        self.problem.to_json()
    }

    fn answers(&self) -> usize {
        self.problem.puzzle.test_inputs.len()
    }
}

impl Env for PuzzleEnv<'_> {
    fn reset(&mut self) -> Result<Conversation> {
        let PuzzleEnvBuilder { problem, harness, .. } = self.task;
        let mut opening = Conversation {
            messages: vec![Message::User(harness.request(&problem.puzzle))],
            tools: harness.announced(&harness.built_in_tools()),
            ..Conversation::default()
        };
        opening.metadata.insert("task_id".to_owned(), json!(problem.id));
        opening.metadata.insert("harness".to_owned(), harness.record());
        Ok(opening)
    }

    /// A picture of each training pair, with the input on the left, and a picture of each test input.
    fn prompt_pictures(&self) -> Result<Vec<Vec<u8>>> {
        let puzzle = &self.task.problem.puzzle;
        let pairs = puzzle.train.iter().map(|pair| vec![&pair.input, &pair.output]);
        let tests = puzzle.test_inputs.iter().map(|input| vec![input]);
        pairs.chain(tests).map(|row| picture(&[row])).collect()
    }

    fn teacher_turn(&mut self, segment: &Segment) -> Result<Turn> {
        let puzzle = &self.task.problem.puzzle;
        let search = self.search.get_or_insert_with(|| Search::new(puzzle, self.seed));
        Ok(search.next_turn(segment))
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        self.tools.call(call)
    }

    fn reply(&mut self, answer: &str) -> Result<Option<String>> {
        let PuzzleEnvBuilder { problem, harness, sandbox } = self.task;
        if !harness.check {
            return Ok(None);
        }
        let fault = misfit(sandbox, answer, &problem.puzzle)?;
        Ok(fault.map(rejection_message))
    }

    fn is_submission(&self, call: &ToolCall) -> bool {
        self.tools.is_submission(call)
    }

    fn is_done(&self) -> bool {
        self.tools.has_every_grid()
    }

    fn last_turn(&self, limit: Ending) -> String {
        demand_for_answer(self.task.harness.answer, limit)
    }

    fn finish(self: Box<Self>, segments: &[Segment], ending: Ending) -> Result<Outcome> {
        let task = self.task;
        // The tool's interpreter ends before the interpreter that runs the answer starts.
        drop(self);

        let attempt = task.final_attempt(segments, ending)?;
        let reward = task.problem.answers.as_ref().map(|answers| attempt.reward(answers));
        let mut outcome = Outcome { reward, ..Outcome::default() };
        outcome.info.insert("attempt".to_owned(), json!(attempt));
        Ok(outcome)
    }
}

impl PuzzleEnvBuilder<'_> {
    /// The grids that an episode has submitted, or that its final program produces.
    fn final_attempt(&self, segments: &[Segment], ending: Ending) -> Result<Attempt> {
        let puzzle = &self.problem.puzzle;
        let conversation =
            Conversation::joined(segments.iter().map(|segment| &segment.conversation));

        if ending == Ending::Answered {
            if self.harness.answer == Answer::Grid {
                return Ok(Attempt::of_grids(submitted(&conversation, puzzle)));
            }
            if let Some(last_turn) = conversation.turns().next_back() {
                return Attempt::of_answer(self.sandbox, &last_turn.content, puzzle);
            }
        }

        let cause = if ending == Ending::OutOfCalls {
            "the episode's calls ran out"
        } else {
            "the episode's tokens ran out"
        };
        Ok(Attempt::without_program(puzzle, cause))
    }
}
