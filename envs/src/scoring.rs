//! What reward functions are given, in TRL's shape, and the weighted sum of what they return.

use anyhow::{Context, Result, ensure};
use arc_data::traces::{Conversation, Message};
use arc_masking::ChatFormat;
use arc_rollout::retry::with_retries;
use arc_rollout::{EnvBuilder, EnvStart, Outcome, Segment, Trajectory};
use arc_sandbox::excerpt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::EnvConfig;
use crate::workers::WorkerPool;

/// A name, and a reward unless the function abstains.
type Part = (String, Option<f64>);

/// What a worker has at the end of an episode.
#[derive(Default, Deserialize)]
pub(crate) struct Finished {
    /// The reward of a class or a server.
    pub(crate) own: Option<Part>,
    /// For the worker that scores the group: a copy of the environment, and of the tools' lists.
    copy: Value,
}

/// What the reward functions give one episode.
#[derive(Default, Deserialize)]
pub(crate) struct Scores {
    /// In the order of `rewards`.
    functions: Vec<Part>,
    /// What they gave `log_metric` and `log_extra`.
    logged: Map<String, Value>,
}

#[derive(Deserialize)]
struct GroupScores {
    episodes: Vec<Scores>,
}

impl Finished {
    /// As [`Outcome::unscored`].
    pub(crate) fn awaiting_group(self, start: EnvStart) -> Value {
        json!({"own": self.own, "copy": self.copy, "step": start.step, "seed": start.group_seed})
    }
}

/// Calls the reward functions once for the whole group. If that fails, the same episodes are scored
/// again, and none is played anew.
pub(crate) fn score_group(
    task: &dyn EnvBuilder,
    config: &EnvConfig,
    workers: &WorkerPool,
    has_tools: bool,
    group: &[&Trajectory],
    format: &ChatFormat,
) -> Result<Vec<Result<Outcome>>> {
    let episodes: Vec<Value> =
        group.iter().map(|episode| arguments_of(episode, has_tools, format)).collect();
    let first = group[0].outcome.unscored.as_ref().context("the episode has its reward")?;
    let request = json!({
        "do": "score",
        "row": task.to_json(),
        "episodes": episodes,
        "seed": first["seed"],
        "step": first["step"],
        "max_steps": config.rl_steps,
    });
    let context = || {
        let endings =
            episodes.iter().map(|it| excerpt(it["text"].as_str().unwrap_or_default(), 200));
        let mut endings: Vec<String> = endings.map(|text| format!("{text:?}")).collect();
        endings.sort();
        endings.dedup();
        format!(
            "the reward keeps failing on {}, where the model wrote {}",
            task.id(),
            endings.join(", ")
        )
    };
    let scores: GroupScores = with_retries(|| {
        let mut worker = workers.lease()?;
        let scores = worker.insist("the reward", &request, group.len() as u32, context)?;
        worker.release();
        Ok(scores)
    })?;
    let outcome = |(episode, scores): (&&Trajectory, Scores)| {
        let mut outcome = episode.outcome.clone();
        let own = Option::deserialize(&outcome.unscored.take().unwrap_or_default()["own"])?;
        scores.add_to(outcome, own, config)
    };
    Ok(group.iter().zip(scores.episodes).map(outcome).collect())
}

/// Without tools TRL parses nothing, and a completion is the decoded text with its thinking.
fn arguments_of(episode: &Trajectory, has_tools: bool, format: &ChatFormat) -> Value {
    let whole = Conversation::joined(episode.segments.iter().map(|segment| &segment.conversation));
    let (prompt, completion) = whole.prompt_and_completion();
    let ids: Vec<u32> =
        episode.segments.iter().flat_map(Segment::completion_ids).copied().collect();
    let text = format.decode_without_special_tokens(&ids);
    let is_parsed = has_tools || completion.len() > 1;
    json!({
        "prompt": as_trl(prompt),
        "completion": is_parsed.then(|| as_trl(completion)),
        "text": text,
        "completion_ids": ids,
        "attempt": episode.outcome.info.get("attempt"),
        "ending": episode.ending,
        "copy": episode.outcome.unscored.as_ref().map(|unscored| &unscored["copy"]),
    })
}

/// A call's arguments are an object, and a result has its tool's name.
fn as_trl(messages: &[Message]) -> Value {
    let mut unanswered = [].iter();
    let converted = messages.iter().map(|message| match message {
        Message::System(text) => json!({"role": "system", "content": text}),
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::Assistant(turn) => {
            unanswered = turn.calls.iter();
            let mut message = json!({"role": "assistant", "content": turn.content, "reasoning_content": turn.reasoning});
            if !turn.calls.is_empty() {
                let functions = turn.calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
                message["tool_calls"] = functions.map(|function| json!({"type": "function", "function": function})).collect();
            }
            message
        }
        Message::Tool(result) => {
            json!({"role": "tool", "name": unanswered.next().map(|call| &call.name), "content": result.content})
        }
    });
    converted.collect()
}

impl Scores {
    /// `outcome` is that of the built-in environment, whose reward is a puzzle's exact match or
    /// a game's. `own` is that of a class or a server.
    pub(crate) fn add_to(
        self,
        mut outcome: Outcome,
        own: Option<Part>,
        config: &EnvConfig,
    ) -> Result<Outcome> {
        let (settings, exact) = (&config.settings, outcome.reward.filter(|_| config.has_puzzles()));
        let name = config.kind().reward_name(config.task_settings()).unwrap_or_default();
        let own = outcome.reward.map(|reward| (name.to_owned(), Some(reward))).or(own);
        let weights = settings.reward_weights.iter().copied().chain(std::iter::repeat(1.0));
        let own = own.into_iter().zip([settings.own_reward_weight]);
        let (mut total, mut is_scored) = (0.0, false);
        for ((name, reward), weight) in own.chain(self.functions.into_iter().zip(weights)) {
            let Some(reward) = reward else { continue };
            (total, is_scored) = (total + weight * reward, is_scored || weight != 0.0);
            outcome.reward_parts.insert(name, reward);
        }
        ensure!(is_scored, "every reward is None");
        ensure!(total.is_finite(), "the sum of the rewards is {total}");
        let passes = outcome.passed == Some(true) || total >= settings.pass_reward;
        outcome.passed = Some(exact.map_or(passes, |share| share >= 1.0));
        outcome.reward = Some(total);
        if !self.logged.is_empty() {
            outcome.info.insert("logged".to_owned(), self.logged.into());
        }
        Ok(outcome)
    }
}
