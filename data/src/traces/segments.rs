//! An episode with several contexts is one record: its last segment, with the earlier ones as
//! records of their own in its metadata.

use serde_json::Value;

use crate::traces::conversation::{Conversation, GIVEN_TURNS};
use crate::traces::formats::read_record;
use crate::traces::trace::Rejection;
use crate::traces::write::to_record;

pub const EARLIER_SEGMENTS: &str = "earlier_segments";
/// In the metadata of a student's own trace: by their number, the ids of those turns that it sampled
/// otherwise than the format would write them.
pub const SAMPLED_TURNS: &str = "sampled_turns";

impl Conversation {
    /// The contexts that came before this one, in order. Most episodes have none.
    pub fn earlier_segments(&self) -> Result<Vec<Self>, Rejection> {
        let read = |record| read_record(record, None).trace.map(|trace| trace.conversation);
        match self.metadata.get(EARLIER_SEGMENTS) {
            None | Some(Value::Null) => Ok(Vec::new()),
            Some(Value::Array(records)) => records.iter().map(read).collect(),
            Some(_) => Err(Rejection::broken(format!("`{EARLIER_SEGMENTS}` is not a list"))),
        }
    }

    pub fn set_earlier_segments(&mut self, segments: &[Self]) {
        if !segments.is_empty() {
            let records = segments.iter().map(|segment| to_record(&segment.without_metadata()));
            self.metadata.insert(EARLIER_SEGMENTS.to_owned(), records.collect());
        }
    }

    /// The first one's prompt and every one's completion. It is for grading, as no model saw it.
    pub fn joined<'a>(segments: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut segments = segments.into_iter();
        let mut whole = segments.next().map(Self::without_metadata).unwrap_or_default();
        segments.for_each(|next| whole.messages.extend_from_slice(next.prompt_and_completion().1));
        whole
    }

    /// But for what decides its tokens.
    fn without_metadata(&self) -> Self {
        let mut metadata = self.metadata.clone();
        metadata.retain(|key, _| [SAMPLED_TURNS, GIVEN_TURNS].contains(&&key[..]));
        Self { messages: self.messages.clone(), tools: self.tools.clone(), metadata }
    }
}
