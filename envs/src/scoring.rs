//! What reward functions are given, in TRL's shape, and the weighted sum of what they return.

use anyhow::{Result, ensure};
use arc_rollout::{Outcome, Segment};
use arc_traces::{Conversation, Message};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::EnvConfig;

/// The name of a puzzle's own reward.
const EXACT_MATCH: &str = "exact_match";

/// A name, and a reward unless the function abstains.
type Part = (String, Option<f64>);

#[derive(Default, Deserialize)]
pub(crate) struct Scores {
    own: Option<Part>,
    /// In the order of `rewards`.
    functions: Vec<Part>,
    /// What they gave `log_metric` and `log_extra`.
    logged: Map<String, Value>,
}

pub(crate) fn reward_request(segments: &[Segment], base: &Outcome, step: u64) -> Value {
    let whole = Conversation::joined(segments.iter().map(|segment| &segment.conversation));
    let (prompt, completion) = whole.prompt_and_completion();
    let ids: Vec<u32> = segments.iter().flat_map(Segment::completion_ids).copied().collect();
    json!({
        "do": "reward",
        "prompt": as_trl(prompt),
        "completion": as_trl(completion),
        "completion_ids": ids,
        "attempt": base.info.get("attempt"),
        "step": step,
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
    /// a game's.
    pub(crate) fn add_to(self, mut outcome: Outcome, config: &EnvConfig) -> Result<Outcome> {
        let (settings, exact) = (&config.settings, outcome.reward.filter(|_| config.has_puzzles()));
        let name = match (config.has_games(), config.games.reward) {
            (false, _) => EXACT_MATCH,
            (true, reward) => reward.name(),
        };
        let own = outcome.reward.map(|reward| (name.to_owned(), Some(reward))).or(self.own);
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
