use arc_rewards::Attempt;
use arc_traces::{Conversation, to_record};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::policy::Segment;

/// Why an episode ended.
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
    /// Whether the budget ended it before an answer.
    pub fn is_unfinished(self) -> bool {
        self != Self::Answered
    }
}

/// A finished episode. Its reward is for whoever has the answers to work out.
#[derive(Clone, Debug)]
pub struct Episode {
    /// What was said. Its metadata has `task_id` and `harness`.
    pub transcript: Segment,
    /// Why it ended.
    pub ending: Ending,
    /// What its program gave.
    pub attempt: Attempt,
}

impl Episode {
    /// The conversation.
    pub fn conversation(&self) -> &Conversation {
        &self.transcript.conversation
    }

    /// A line in our trace format, with the attempt and the exact tokens beside the messages.
    pub fn to_record(&self, reward: Option<f64>) -> Value {
        let tokens = &self.transcript.tokens;
        let trained = tokens.spans().filter(|(role, _)| role.is_trained());
        let mut record = to_record(self.conversation());
        record["ending"] = json!(self.ending);
        record["forced"] = self.transcript.is_forced.into();
        record["reward"] = json!(reward);
        record["attempt"] = json!(self.attempt);
        record["input_ids"] = json!(tokens.ids());
        record["trained_spans"] = trained.map(|(_, span)| json!([span.start, span.end])).collect();
        record
    }
}
