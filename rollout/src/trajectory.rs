use std::collections::BTreeMap;

use arc_data::traces::Conversation;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::segment::Segment;
use crate::versions::Versions;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// With an answer that was accepted.
    Answered,
    /// A turn was cut off, or gave no answer when only the answer's tokens were left.
    OutOfTokens,
    /// A turn gave no answer after the last call that the budget has.
    OutOfCalls,
    /// The prompt leaves no room for an answer, so nothing was played.
    PromptTooLong,
}

impl Ending {
    pub fn is_unfinished(self) -> bool {
        self != Self::Answered
    }
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// `None` if the task's answers are withheld, or nothing was played.
    pub reward: Option<f64>,
    /// Whether the task is solved, where the reward has a scale of its own. Else 1 means solved.
    pub passed: Option<bool>,
    /// Named parts of the reward, if it has several. RL logs the mean of each.
    pub reward_parts: BTreeMap<String, f64>,
    /// Further keys of the episode's record.
    pub info: Map<String, Value>,
    /// While the reward awaits the rest of the group: what [`crate::EnvBuilder::score`] needs.
    pub unscored: Option<Value>,
}

impl Outcome {
    pub fn is_solved(&self) -> bool {
        self.passed.unwrap_or(self.reward >= Some(1.0))
    }

    /// Writes its keys into an episode's record, which is an object.
    pub fn add_to(&self, record: &mut Value) {
        record["reward"] = json!(self.reward);
        if let Some(passed) = self.passed {
            record["passed"] = passed.into();
        }
        for (name, part) in &self.reward_parts {
            record["reward_parts"][name] = json!(part);
        }
        self.info.iter().for_each(|(key, value)| record[key] = value.clone());
    }
}

#[derive(Clone, Debug)]
pub struct Trajectory {
    /// At least one.
    pub segments: Vec<Segment>,
    pub ending: Ending,
    /// Its reward, which spans all segments.
    pub outcome: Outcome,
    pub versions: Versions,
}

impl Trajectory {
    /// The segment with the answer.
    pub fn last(&self) -> &Segment {
        self.segments.last().expect("an episode has a segment")
    }

    /// As a trace: the last segment, which holds the earlier ones.
    pub fn to_trace(&self) -> Conversation {
        let mut all: Vec<_> = self.segments.iter().map(|each| each.conversation.clone()).collect();
        let mut last = all.pop().unwrap_or_default();
        last.set_earlier_segments(&all);
        last
    }
}
