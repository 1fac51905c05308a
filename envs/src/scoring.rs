//! Calls the user's reward functions with the arguments that TRL would give them, and adds up what
//! they return with the config's weights.

use anyhow::{Context, Result, ensure};
use arc_data::traces::{Conversation, Message, Turn};
use arc_masking::ChatFormat;
use arc_rollout::retry::with_retries;
use arc_rollout::{EnvBuilder, EnvStart, Outcome, Segment, Trajectory};
use arc_sandbox::excerpt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::config::EnvConfig;
use crate::workers::WorkerPool;

/// How much of each completion an error message quotes.
const MAX_QUOTED_BYTES: usize = 200;

/// One term of an episode's reward. In JSON it is `[name, reward]`.
#[derive(Deserialize, Serialize)]
pub(crate) struct RewardPart(
    String,
    /// `None` if the function abstains.
    Option<f64>,
);

/// A worker's reply at the end of an episode.
#[derive(Default, Deserialize)]
pub(crate) struct Finished {
    /// The reward that a class or a server gives.
    pub(crate) own: Option<RewardPart>,
    /// A copy of the environment's object and of the tools' lists, for the worker that scores the group.
    copy: Value,
}

/// What the reward functions give one episode.
#[derive(Default, Deserialize)]
pub(crate) struct Scores {
    /// One part for each function, in the order of `env.rewards`.
    functions: Vec<RewardPart>,
    /// The values that the functions passed to `log_metric` and `log_extra`.
    logged: Map<String, Value>,
}

/// A worker's reply to a request to score a group.
#[derive(Deserialize)]
struct GroupScores {
    episodes: Vec<Scores>,
}

impl Finished {
    /// What [`Outcome::unscored`] holds until [`score_group`] reads it.
    pub(crate) fn awaiting_group(self, start: EnvStart) -> Value {
        json!({"own": self.own, "copy": self.copy, "step": start.step, "seed": start.group_seed})
    }
}

/// Calls the reward functions once for the whole group. If the call fails, it is retried with the same
/// episodes, and no episode is played again.
pub(crate) fn score_group(
    task: &dyn EnvBuilder,
    config: &EnvConfig,
    workers: &WorkerPool,
    has_tools: bool,
    group: &[&Trajectory],
    format: &ChatFormat,
) -> Result<Vec<Result<Outcome>>> {
    let episodes: Vec<Value> =
        group.iter().map(|episode| reward_arguments(episode, has_tools, format)).collect();
    let first = group[0].outcome.unscored.as_ref().context("the episode is already scored")?;
    let request = json!({
        "do": "score",
        "row": task.to_json(),
        "episodes": episodes,
        "seed": first["seed"],
        "step": first["step"],
        "max_steps": config.rl_steps,
    });

    let context = || describe_failure(task.id(), &episodes);
    let scores: GroupScores = with_retries(|| {
        let mut worker = workers.lease()?;
        let scores = worker.insist("the reward", &request, group.len() as u32, context)?;
        worker.release();
        Ok(scores)
    })?;

    let mut outcomes = Vec::new();
    for (episode, scores) in group.iter().zip(scores.episodes) {
        outcomes.push(scored_outcome(episode, scores, config));
    }
    Ok(outcomes)
}

fn scored_outcome(episode: &Trajectory, scores: Scores, config: &EnvConfig) -> Result<Outcome> {
    let mut outcome = episode.outcome.clone();
    let unscored = outcome.unscored.take().unwrap_or_default();
    let own_reward = Option::deserialize(&unscored["own"])?;
    scores.add_to(outcome, own_reward, config)
}

/// Quotes the distinct completions of a group, because one of them has often caused the failure.
fn describe_failure(task_id: &str, arguments: &[Value]) -> String {
    let mut quotes = Vec::new();
    for episode in arguments {
        let text = excerpt(episode["text"].as_str().unwrap_or_default(), MAX_QUOTED_BYTES);
        quotes.push(format!("{text:?}"));
    }
    quotes.sort();
    quotes.dedup();
    format!("the reward keeps failing on {task_id}, where the model wrote {}", quotes.join(", "))
}

/// What the reward functions are told of one episode.
fn reward_arguments(episode: &Trajectory, has_tools: bool, format: &ChatFormat) -> Value {
    let whole = Conversation::joined(episode.segments.iter().map(|segment| &segment.conversation));
    let (prompt, completion) = whole.prompt_and_completion();
    let ids: Vec<u32> =
        episode.segments.iter().flat_map(Segment::completion_ids).copied().collect();

    // Without tools TRL parses nothing, and a completion is the decoded text with its reasoning.
    let is_parsed = has_tools || completion.len() > 1;
    json!({
        "prompt": trl_messages(prompt),
        "completion": is_parsed.then(|| trl_messages(completion)),
        "text": format.decode_without_special_tokens(&ids),
        "completion_ids": ids,
        "attempt": episode.outcome.info.get("attempt"),
        "ending": episode.ending,
        "copy": episode.outcome.unscored.as_ref().map(|unscored| &unscored["copy"]),
    })
}

/// Messages in TRL's format, where a call's arguments are an object and a result has its tool's name.
fn trl_messages(messages: &[Message]) -> Value {
    let mut unanswered_calls = [].iter();
    let mut converted = Vec::new();
    for message in messages {
        converted.push(match message {
            Message::System(text) => json!({"role": "system", "content": text}),
            Message::User(text) => json!({"role": "user", "content": text}),
            Message::Assistant(turn) => {
                unanswered_calls = turn.calls.iter();
                trl_assistant_message(turn)
            }
            Message::Tool(result) => {
                let name = unanswered_calls.next().map(|call| &call.name);
                json!({"role": "tool", "name": name, "content": result.content})
            }
        });
    }
    converted.into()
}

fn trl_assistant_message(turn: &Turn) -> Value {
    let mut calls = Vec::new();
    for call in &turn.calls {
        let function = json!({"name": call.name, "arguments": call.arguments});
        calls.push(json!({"type": "function", "function": function}));
    }

    let mut message =
        json!({"role": "assistant", "content": turn.content, "reasoning_content": turn.reasoning});
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

impl Scores {
    /// Sets the reward of `outcome` to the weighted sum of all parts.
    ///
    /// `outcome` comes from the built-in environment, and has a reward for a puzzle or a game. If it
    /// has none, `user_reward` from a class or a server is the environment's own reward.
    pub(crate) fn add_to(
        self,
        mut outcome: Outcome,
        user_reward: Option<RewardPart>,
        config: &EnvConfig,
    ) -> Result<Outcome> {
        let settings = &config.settings;
        let built_in_reward = outcome.reward;
        let own_reward = match built_in_reward {
            Some(reward) => {
                let name = config.kind().reward_name(config.task_settings()).unwrap_or_default();
                Some(RewardPart(name.to_owned(), Some(reward)))
            }
            None => user_reward,
        };

        let mut weighted_parts = Vec::new();
        if let Some(part) = own_reward {
            weighted_parts.push((part, settings.own_reward_weight));
        }
        for (index, part) in self.functions.into_iter().enumerate() {
            weighted_parts.push((part, settings.reward_weights.get(index).copied().unwrap_or(1.0)));
        }

        let mut total = 0.0;
        let mut is_scored = false;
        for (RewardPart(name, reward), weight) in weighted_parts {
            let Some(reward) = reward else { continue };
            total += weight * reward;
            is_scored |= weight != 0.0;
            outcome.reward_parts.insert(name, reward);
        }
        ensure!(is_scored, "every reward is None");
        ensure!(total.is_finite(), "the sum of the rewards is {total}");

        // Only an exact match solves a puzzle, whatever the user's functions add.
        let is_solved = match built_in_reward {
            Some(exact_match) if config.has_puzzles() => exact_match >= 1.0,
            _ => outcome.passed == Some(true) || total >= settings.pass_reward,
        };
        outcome.passed = Some(is_solved);
        outcome.reward = Some(total);
        if !self.logged.is_empty() {
            outcome.info.insert("logged".to_owned(), self.logged.into());
        }
        Ok(outcome)
    }
}
