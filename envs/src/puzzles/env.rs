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
use super::wording::{last_turn, rejected};
use crate::harness::{Answer, Harness};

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
        let metadata = [("task_id", json!(problem.id)), ("harness", harness.record())];
        Ok(Conversation {
            messages: vec![Message::User(harness.request(&problem.puzzle))],
            tools: harness.announced(&harness.built_in_tools()),
            metadata: metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        })
    }

    /// One for each training pair, with the input on the left, and one for each test input.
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
        let fault = if harness.check { misfit(sandbox, answer, &problem.puzzle)? } else { None };
        Ok(fault.map(rejected))
    }

    fn is_submission(&self, call: &ToolCall) -> bool {
        self.tools.is_submission(call)
    }

    fn is_done(&self) -> bool {
        self.tools.has_every_grid()
    }

    fn last_turn(&self, limit: Ending) -> String {
        last_turn(self.task.harness.answer.name(), limit)
    }

    fn finish(self: Box<Self>, segments: &[Segment], ending: Ending) -> Result<Outcome> {
        let PuzzleEnvBuilder { problem: Problem { puzzle, answers, .. }, harness, sandbox } =
            self.task;
        // The tool's interpreter ends before that of the answer starts.
        drop(self);
        let conversation = &Conversation::joined(segments.iter().map(|each| &each.conversation));
        let attempt = match (ending, harness.answer, conversation.turns().next_back()) {
            (Ending::Answered, Answer::Grid, _) => {
                Attempt::of_grids(submitted(conversation, puzzle))
            }
            (Ending::Answered, _, Some(turn)) => {
                Attempt::of_answer(sandbox, &turn.content, puzzle)?
            }
            (Ending::OutOfCalls, ..) => {
                Attempt::without_program(puzzle, "the episode's calls ran out")
            }
            _ => Attempt::without_program(puzzle, "the episode's tokens ran out"),
        };
        let reward = answers.as_ref().map(|answers| attempt.reward(answers));
        let info = [("attempt".to_owned(), json!(attempt))].into_iter().collect();
        Ok(Outcome { reward, info, ..Outcome::default() })
    }
}
