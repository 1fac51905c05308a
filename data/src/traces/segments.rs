//! Episodes whose context was restarted, for example after a summary. Each context is a *segment*.
//!
//! Such an episode is stored as one record. The record's messages are the last segment, and its
//! metadata holds each earlier segment as a record of its own.

use serde_json::Value;

use crate::traces::conversation::{Conversation, GIVEN_TURNS};
use crate::traces::formats::read_record;
use crate::traces::trace::Rejection;
use crate::traces::write::to_record;

/// The metadata key of the list of earlier segments.
pub const EARLIER_SEGMENTS: &str = "earlier_segments";

/// The metadata key, in a trace that the student sampled, of a map from turn numbers to token ids.
/// The map has only the turns whose sampled ids differ from the ids that the chat format gives
/// them.
pub const SAMPLED_TURNS: &str = "sampled_turns";

impl Conversation {
    /// The segments that came before this conversation, in order. Most episodes have none.
    pub fn earlier_segments(&self) -> Result<Vec<Self>, Rejection> {
        let read = |record| read_record(record, None).trace.map(|trace| trace.conversation);
        match self.metadata.get(EARLIER_SEGMENTS) {
            None | Some(Value::Null) => Ok(Vec::new()),
            Some(Value::Array(records)) => records.iter().map(read).collect(),
            Some(_) => Err(Rejection::broken(format!("`{EARLIER_SEGMENTS}` is not a list"))),
        }
    }

    /// Stores `segments` in the metadata. An empty list changes nothing.
    pub fn set_earlier_segments(&mut self, segments: &[Self]) {
        if !segments.is_empty() {
            let records =
                segments.iter().map(|segment| to_record(&segment.with_minimal_metadata()));
            self.metadata.insert(EARLIER_SEGMENTS.to_owned(), records.collect());
        }
    }

    /// The first segment's prompt, followed by the completions of all segments. No model saw this
    /// conversation, so it serves only for grading.
    pub fn joined<'a>(segments: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut segments = segments.into_iter();
        let mut joined = segments.next().map(Self::with_minimal_metadata).unwrap_or_default();
        for segment in segments {
            let (_prompt, completion) = segment.prompt_and_completion();
            joined.messages.extend_from_slice(completion);
        }
        joined
    }

    /// A copy that keeps only the metadata that affects how the conversation is tokenized.
    fn with_minimal_metadata(&self) -> Self {
        let mut metadata = self.metadata.clone();
        metadata.retain(|key, _| key == SAMPLED_TURNS || key == GIVEN_TURNS);
        Self { messages: self.messages.clone(), tools: self.tools.clone(), metadata }
    }
}
