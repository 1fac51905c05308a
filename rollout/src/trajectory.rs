//! A finished episode: its tokens, why it ended, and its reward.

use std::collections::BTreeMap;

use arc_data::traces::Conversation;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::segment::Segment;
use crate::versions::Versions;

/// Why an episode ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The model gave an answer, and the environment accepted it as final. It may still be wrong.
    Answered,
    /// A turn was cut off, or gave no answer when only the answer's tokens were left.
    OutOfTokens,
    /// A turn gave no answer after the budget's last tool call.
    OutOfCalls,
    /// The prompt leaves no room for an answer, so nothing was played.
    PromptTooLong,
}

impl Ending {
    pub fn is_unfinished(self) -> bool {
        self != Self::Answered
    }
}

/// What the environment makes of a finished episode.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// `None` if the task's answers are withheld, or nothing was played.
    pub reward: Option<f64>,
    /// Whether the task is solved, if the reward has a scale of its own. With `None`, a reward of 1
    /// means solved.
    pub passed: Option<bool>,
    /// The named parts of the reward, if there are several. RL logs the mean of each part.
    pub reward_parts: BTreeMap<String, f64>,
    /// Further keys of the episode's record.
    pub info: Map<String, Value>,
    /// `Some` while the reward waits for the rest of the episode's group. It holds the data that
    /// [`crate::EnvBuilder::score`] will need.
    pub unscored: Option<Value>,
}

impl Outcome {
    pub fn is_solved(&self) -> bool {
        self.passed.unwrap_or(self.reward >= Some(1.0))
    }

    /// Writes the outcome's keys into an episode's record, which must be a JSON object.
    pub fn add_to(&self, record: &mut Value) {
        record["reward"] = json!(self.reward);
        if let Some(passed) = self.passed {
            record["passed"] = passed.into();
        }
        for (name, part) in &self.reward_parts {
            record["reward_parts"][name] = json!(part);
        }
        for (key, value) in &self.info {
            record[key] = value.clone();
        }
    }
}

/// One finished episode, also called a rollout.
#[derive(Clone, Debug)]
pub struct Trajectory {
    /// Never empty.
    pub segments: Vec<Segment>,
    pub ending: Ending,
    /// The reward, which all segments share.
    pub outcome: Outcome,
    pub versions: Versions,
}

impl Trajectory {
    /// The segment with the answer.
    pub fn last(&self) -> &Segment {
        self.segments.last().expect("an episode has a segment")
    }

    /// The episode as a trace: the last segment's conversation, with the earlier ones in its metadata.
    pub fn to_trace(&self) -> Conversation {
        let mut conversations: Vec<Conversation> =
            self.segments.iter().map(|segment| segment.conversation.clone()).collect();
        let mut trace = conversations.pop().unwrap_or_default();
        trace.set_earlier_segments(&conversations);
        trace
    }
}
