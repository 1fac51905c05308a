use std::collections::BTreeMap;

use arc_traces::to_record;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::segment::Segment;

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
#[non_exhaustive]
pub struct Outcome {
    /// From 0 to 1. `None` if the task's answers are withheld.
    pub reward: Option<f64>,
    /// Named parts of the reward, if it has several. RL logs the mean of each.
    pub reward_parts: BTreeMap<String, f64>,
    /// Further keys of the episode's record.
    pub info: Map<String, Value>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trajectory {
    /// At least one. No environment starts a second yet.
    pub segments: Vec<Segment>,
    pub ending: Ending,
    /// Its reward, which spans all segments.
    pub outcome: Outcome,
}

impl Trajectory {
    /// The segment with the answer.
    pub fn last(&self) -> &Segment {
        self.segments.last().expect("an episode has a segment")
    }

    /// A line in our trace format, with the outcome and the exact tokens beside the messages.
    pub fn to_record(&self) -> Value {
        let Segment { conversation, tokens, is_forced, .. } = self.last();
        let trained = tokens.spans().filter(|(role, _)| role.is_trained());
        let mut record = to_record(conversation);
        record["ending"] = json!(self.ending);
        record["forced"] = json!(is_forced);
        record["reward"] = json!(self.outcome.reward);
        for (name, part) in &self.outcome.reward_parts {
            record["reward_parts"][name] = json!(part);
        }
        self.outcome.info.iter().for_each(|(key, value)| record[key] = value.clone());
        record["input_ids"] = json!(tokens.ids());
        record["trained_spans"] = trained.map(|(_, span)| json!([span.start, span.end])).collect();
        record
    }
}
