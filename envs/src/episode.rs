//! The environment of one episode: the user's prompt, tools and rewards, around the built-in
//! environment that the task brings.

use std::sync::Arc;

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_data::traces::{Conversation, Message, ToolCall, ToolResult, Turn};
use arc_masking::ChatFormat;
use arc_rollout::{
    Ending, Env, EnvBuilder, EnvStart, Outcome, Segment, Trajectory, tool_name, unknown_tool,
};
use arc_sandbox::excerpt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::EnvConfig;
use crate::leaks::ROW_KEY;
use crate::resources::EnvResources;
use crate::scoring::{Finished, Scores, score_group};
use crate::task::Task;
use crate::workers::{Lease, WorkerPool};

/// The limit on a text from the user's code, which is more than any context holds. The middle of a
/// longer text is left out before it is tokenized.
const MOST_TEXT_BYTES: usize = 1 << 20;

/// What the user's config and code add to a task's built-in environment.
#[derive(Clone, Copy)]
pub(crate) struct UserParts<'a> {
    pub(crate) config: &'a EnvConfig,
    /// `None` if the config names no code.
    pub(crate) workers: Option<&'a WorkerPool>,
    /// The schemas of the built-in tools, and then those of the user's.
    pub(crate) tools: &'a [Value],
}

/// Makes a [`TaskEnv`] for each episode of one task.
pub(crate) struct TaskEnvBuilder<'a> {
    task: Arc<dyn Task>,
    user_parts: UserParts<'a>,
    resources: EnvResources<'a>,
    built_in: Box<dyn EnvBuilder + 'a>,
}

/// Sends each tool call either to the built-in environment or to the user's code.
struct TaskEnv<'a> {
    task: &'a dyn Task,
    user_parts: UserParts<'a>,
    start: EnvStart,
    /// Has the built-in tools, and the reward of a puzzle or a game.
    built_in: Box<dyn Env + 'a>,
    /// The process that runs the user's code for this episode, from `reset` on.
    worker: Option<Lease<'a>>,
    /// Whether one of the user's tools has ended the episode.
    is_done: bool,
}

/// A worker's reply to `reset` or to a tool call.
#[derive(Deserialize)]
struct Said {
    text: String,
    #[serde(default)]
    is_error: bool,
    /// Whether the call has ended the episode.
    #[serde(default)]
    is_done: bool,
}

impl<'a> TaskEnvBuilder<'a> {
    pub(crate) fn new(
        task: Arc<dyn Task>,
        user_parts: UserParts<'a>,
        resources: EnvResources<'a>,
    ) -> Result<Self> {
        let built_in = task.environment(resources)?;
        Ok(Self { task, user_parts, resources, built_in })
    }
}

impl EnvBuilder for TaskEnvBuilder<'_> {
    fn id(&self) -> &str {
        self.task.id()
    }

    fn build(&self, start: EnvStart) -> Box<dyn Env + '_> {
        Box::new(TaskEnv {
            task: &*self.task,
            user_parts: self.user_parts,
            start,
            built_in: self.built_in.build(start),
            worker: None,
            is_done: false,
        })
    }

    fn score(&self, group: &[&Trajectory], format: &ChatFormat) -> Result<Vec<Result<Outcome>>> {
        let UserParts { config, workers, tools } = self.user_parts;
        let workers = workers.context("reward functions need a worker")?;
        score_group(self, config, workers, !tools.is_empty(), group, format)
    }

    fn to_json(&self) -> Value {
        self.task.to_json()
    }

    fn augmented(&self, seed: u64) -> Result<Option<Arc<dyn EnvBuilder + '_>>> {
        let Some(variation) = self.task.augmented(seed) else { return Ok(None) };
        Ok(Some(Arc::new(TaskEnvBuilder::new(variation, self.user_parts, self.resources)?)))
    }

    fn answers(&self) -> usize {
        self.built_in.answers()
    }
}

impl TaskEnv<'_> {
    /// Calls the `reset` of the user's class or server, and returns what it adds to the prompt.
    fn reset_worker(&mut self) -> Result<String> {
        let Some(workers) = self.user_parts.workers else { return Ok(String::new()) };
        let request = json!({
            "do": "reset",
            "row": self.task.to_json(),
            "puzzle": self.task.for_tools(),
            "seed": self.start.group_seed,
        });
        let context = || format!("`reset` keeps failing on {}", self.task.id());
        let worker = self.worker.insert(workers.lease()?);
        let Said { text, .. } = worker.insist("`reset`", &request, 1, context)?;
        Ok(excerpt(&text, MOST_TEXT_BYTES))
    }
}

impl Env for TaskEnv<'_> {
    fn reset(&mut self) -> Result<Conversation> {
        let UserParts { config, tools, .. } = self.user_parts;
        let mut opening = Conversation {
            messages: config.opening_messages(self.task)?,
            tools: config.harness.announced(tools),
            ..Conversation::default()
        };
        opening.metadata.insert("task_id".to_owned(), self.task.id().into());
        opening.metadata.insert("harness".to_owned(), config.record());
        if let Some(key) = self.task.overlap_key() {
            opening.metadata.insert(ROW_KEY.to_owned(), key.into());
        }

        let mut addition = String::new();
        if self.task.opens_with_observation()
            && let Some(Message::User(observation)) = self.built_in.reset()?.messages.last()
        {
            addition = format!("\n\n{observation}");
        }
        addition += &self.reset_worker()?;
        if let Some(Message::User(prompt)) = opening.messages.last_mut() {
            *prompt += &addition;
        }

        if matches!(&opening.messages[..], [Message::User(prompt)] if prompt.trim().is_empty()) {
            let message = format!("{} has no prompt, and `reset` adds none", self.task.title());
            let hint = "give it a `prompt`, or make one with `harness.template`";
            return Err(bad_input(message, hint));
        }
        Ok(opening)
    }

    fn begin_turn(&mut self) {
        self.built_in.begin_turn();
    }

    fn prompt_pictures(&self) -> Result<Vec<Vec<u8>>> {
        self.built_in.prompt_pictures()
    }

    fn state_picture(&self) -> Result<Option<Vec<u8>>> {
        self.built_in.state_picture()
    }

    fn teacher_turn(&mut self, segment: &Segment) -> Result<Turn> {
        self.built_in.teacher_turn(segment)
    }

    fn call(&mut self, call: &ToolCall) -> Result<ToolResult> {
        let UserParts { config, tools, .. } = self.user_parts;
        let Some(position) = tools.iter().position(|tool| tool_name(tool) == call.name) else {
            return Ok(unknown_tool(&call.name, tools));
        };
        let is_built_in = position < config.harness.built_in_tools().len();
        let worker = match &mut self.worker {
            Some(worker) if !is_built_in => worker,
            _ => return self.built_in.call(call),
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
        self.built_in.reply(text)
    }

    fn is_submission(&self, call: &ToolCall) -> bool {
        self.built_in.is_submission(call)
    }

    fn is_done(&self) -> bool {
        self.is_done || self.built_in.is_done()
    }

    fn last_turn(&self, limit: Ending) -> String {
        self.built_in.last_turn(limit)
    }

    fn finish(self: Box<Self>, segments: &[Segment], ending: Ending) -> Result<Outcome> {
        let Self { task, user_parts, start, built_in, worker, .. } = *self;
        let config = user_parts.config;
        let mut outcome = built_in.finish(segments, ending)?;
        if let Some(name) = &config.name {
            outcome.info.insert("env".to_owned(), name.as_str().into());
        }

        // There is nothing to score if a puzzle's answers are withheld, or if no turn was played.
        let has_no_answers = config.has_puzzles() && outcome.reward.is_none();
        if has_no_answers || ending == Ending::PromptTooLong {
            outcome.passed = if config.has_puzzles() { None } else { Some(false) };
            return Ok(outcome);
        }

        let mut finished = Finished::default();
        if let Some(mut worker) = worker {
            let context = || format!("`get_reward` keeps failing on {}", task.id());
            finished = worker.insist("the reward", &json!({"do": "finish"}), 1, context)?;
            worker.release();
        }

        // Reward functions are given a whole group at once, so `EnvBuilder::score` calls them later.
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
