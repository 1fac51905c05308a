//! One episode with a user's prompt, tools and rewards, around a row, or the `Env` of a puzzle
//! or a game.

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_masking::ChatFormat;
use arc_rollout::{
    Ending, Env, EnvBuilder, EnvStart, Outcome, PythonSession, Segment, Trajectory, tool_name,
    unknown_tool,
};
use arc_sandbox::{Sandbox, Start, excerpt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::EnvConfig;
use crate::games::GameTask;
use crate::leaks::ROW_KEY;
use crate::puzzles::{PuzzleTask, PythonTool};
use crate::rows::Row;
use crate::scoring::{Finished, Scores, score_group};
use crate::task::Input;
use crate::workers::{Lease, WorkerPool};

/// More than any context holds. The middle of a longer text is left out before it is tokenized.
const MOST_TEXT_BYTES: usize = 1 << 20;

pub(crate) struct CustomTask<'a> {
    pub(crate) config: &'a EnvConfig,
    pub(crate) workers: Option<&'a WorkerPool>,
    pub(crate) tools: &'a [Value],
    pub(crate) base: Base<'a>,
}

pub(crate) enum Base<'a> {
    Puzzle(PuzzleTask<'a>),
    Game(&'a Row, GameTask<'a>),
    Row(&'a Row, Option<&'a Sandbox>),
}

struct CustomEnv<'a> {
    task: &'a CustomTask<'a>,
    start: EnvStart,
    /// It has the built-in tools, and the reward of a puzzle or a game.
    base: Box<dyn Env + 'a>,
    worker: Option<Lease<'a>>,
    is_done: bool,
}

/// The `python` tool, if a row has it. Its interpreter gets none of the row's fields.
struct RowBase<'a>(Option<PythonSession<'a>>);

#[derive(Deserialize)]
struct Said {
    text: String,
    #[serde(default)]
    is_error: bool,
    #[serde(default)]
    is_done: bool,
}

impl EnvBuilder for CustomTask<'_> {
    fn id(&self) -> &str {
        match &self.base {
            Base::Puzzle(puzzle) => puzzle.id(),
            Base::Game(row, _) | Base::Row(row, _) => &row.id,
        }
    }

    fn build(&self, start: EnvStart) -> Box<dyn Env + '_> {
        let base = match &self.base {
            Base::Puzzle(puzzle) => puzzle.build(start),
            Base::Game(_, game) => game.build(start),
            Base::Row(_, sandbox) => {
                let is_stateful = self.config.harness.python == PythonTool::Stateful;
                let empty = Start { seed: start.seed, ..Start::default() };
                Box::new(RowBase(
                    sandbox.map(|sandbox| PythonSession::new(sandbox, empty, is_stateful)),
                ))
            }
        };
        Box::new(CustomEnv { task: self, start, base, worker: None, is_done: false })
    }

    fn score(&self, group: &[&Trajectory], format: &ChatFormat) -> Result<Vec<Result<Outcome>>> {
        let workers = self.workers.context("reward functions need a worker")?;
        score_group(self, self.config, workers, !self.tools.is_empty(), group, format)
    }

    fn to_json(&self) -> Value {
        match &self.base {
            Base::Puzzle(puzzle) => puzzle.to_json(),
            Base::Game(row, _) | Base::Row(row, _) => row.fields.clone().into(),
        }
    }

    fn augmented(&self, seed: u64) -> Option<Box<dyn EnvBuilder + '_>> {
        let Base::Puzzle(puzzle) = &self.base else { return None };
        Some(Box::new(CustomTask { base: Base::Puzzle(puzzle.variation(seed)), ..*self }))
    }

    fn answers(&self) -> usize {
        if let Base::Puzzle(puzzle) = &self.base { puzzle.answers() } else { 1 }
    }
}

impl Env for CustomEnv<'_> {
    fn reset(&mut self) -> Result<Conversation> {
        let CustomTask { config, workers, tools, base } = self.task;
        let mut opening =
            Conversation { tools: config.announced(tools), ..Conversation::default() };
        let mut note = |key: &str, value: Value| opening.metadata.insert(key.to_owned(), value);
        note("task_id", self.task.id().into());
        note("harness", config.record());
        let (input, for_tools) = match base {
            Base::Puzzle(builder) => {
                let puzzle = &builder.problem.puzzle;
                let test: Vec<_> =
                    puzzle.test_inputs.iter().map(|input| json!({"input": input})).collect();
                (Input::Puzzle(puzzle), json!({"train": puzzle.train, "test": test}))
            }
            Base::Game(row, _) | Base::Row(row, _) => {
                note(ROW_KEY, row.key().into());
                (Input::Row(row), Value::Null)
            }
        };
        opening.messages = config.messages(input)?;
        if let (Base::Game(..), Some(Message::User(prompt))) = (base, opening.messages.last_mut())
            && let Some(Message::User(board)) = self.base.reset()?.messages.last()
        {
            prompt.extend(["\n\n", board]);
        }
        if let Some(workers) = workers {
            let (row, seed) = (self.task.to_json(), self.start.group_seed);
            let request = json!({"do": "reset", "row": row, "puzzle": for_tools, "seed": seed});
            let context = || format!("`reset` keeps failing on {}", self.task.id());
            let worker = self.worker.insert(workers.lease()?);
            let Said { text, .. } = worker.insist("`reset`", &request, 1, context)?;
            if let Some(Message::User(prompt)) = opening.messages.last_mut() {
                *prompt += &excerpt(&text, MOST_TEXT_BYTES);
            }
        }
        if matches!(&opening.messages[..], [Message::User(prompt)] if prompt.trim().is_empty()) {
            let message = format!("row {} has no prompt, and `reset` adds none", self.task.id());
            return Err(bad_input(
                message,
                "give it a `prompt`, or make one with `harness.template`",
            ));
        }
        Ok(opening)
    }

    fn begin_turn(&mut self) {
        self.base.begin_turn();
    }

    fn prompt_pictures(&self) -> Result<Vec<Vec<u8>>> {
        self.base.prompt_pictures()
    }

    fn state_picture(&self) -> Result<Option<Vec<u8>>> {
        self.base.state_picture()
    }

    fn teacher_turn(&mut self, segment: &Segment) -> Result<Turn> {
        self.base.teacher_turn(segment)
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let CustomTask { config, tools, .. } = self.task;
        let Some(place) = tools.iter().position(|tool| tool_name(tool) == call.name) else {
            return Ok(unknown_tool(&call.name, tools));
        };
        let Some(worker) = self.worker.as_mut().filter(|_| place >= config.harness.tools().len())
        else {
            return self.base.call(call);
        };
        if self.is_done {
            return Ok(ToolResult::error("the episode is over"));
        }
        let request = json!({"do": "call", "name": call.name, "arguments": call.arguments});
        let Said { text, is_error, is_done } = worker.ask(&format!("`{}`", call.name), &request)?;
        self.is_done = is_done;
        Ok(ToolResult { content: excerpt(&text, MOST_TEXT_BYTES), is_error })
    }

    fn reply(&mut self, text: &str) -> Result<Option<String>> {
        self.base.reply(text)
    }

    fn is_submission(&self, call: &ToolCall) -> bool {
        self.base.is_submission(call)
    }

    fn is_done(&self) -> bool {
        self.is_done || self.base.is_done()
    }

    fn last_turn(&self, limit: Ending) -> String {
        self.base.last_turn(limit)
    }

    fn finish(self: Box<Self>, segments: &[Segment], ending: Ending) -> Result<Outcome> {
        let Self { task, start, base, worker, .. } = *self;
        let config = task.config;
        let mut outcome = base.finish(segments, ending)?;
        outcome.info.extend(config.name.iter().map(|name| ("env".to_owned(), name.clone().into())));
        let has_no_answers = config.has_puzzles() && outcome.reward.is_none();
        if has_no_answers || ending == Ending::PromptTooLong {
            outcome.passed = (!config.has_puzzles()).then_some(false);
            return Ok(outcome);
        }
        let mut finished = Finished::default();
        if let Some(mut worker) = worker {
            let context = || format!("`get_reward` keeps failing on {}", task.id());
            finished = worker.insist("the reward", &json!({"do": "finish"}), 1, context)?;
            worker.release();
        }
        if !config.settings.rewards.is_empty() {
            outcome.unscored = Some(finished.awaiting_group(start));
            return Ok(outcome);
        }
        if config.has_own_scale() {
            Scores::default().add_to(outcome, finished.own, config)
        } else {
            Ok(outcome)
        }
    }
}

impl Env for RowBase<'_> {
    fn reset(&mut self) -> Result<Conversation> {
        Ok(Conversation::default())
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        self.0.as_mut().context("the `python` tool needs a sandbox")?.call(call)
    }

    fn finish(self: Box<Self>, _: &[Segment], _: Ending) -> Result<Outcome> {
        Ok(Outcome::default())
    }
}
