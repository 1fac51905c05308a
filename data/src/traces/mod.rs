//! Conversations, and the formats that teachers, logs and datasets store them in.
//!
//! Every record that is read becomes either a [`Conversation`] or a [`Rejection`] that gives the
//! true reason. `formats` converts a single record, `reading` streams files and joins the records
//! that belong together, and `write` stores conversations in arc-train's own format.
//!
//! This module knows nothing of tokens or ARC.

mod conversation;
mod formats;
mod python_json;
mod reading;
mod segments;
mod trace;
mod write;

pub use conversation::{
    Conversation, GIVEN_TURNS, MAX_TEXT_BYTES, Message, ToolCall, ToolResult, Turn,
};
pub use formats::{
    ApiReply, Finish, UNREAD_FIELDS, Untyped, media_field, read_api_reply, remove_nulls,
};
pub use python_json::python_json;
pub use reading::{Converter, ReadOptions, read_trace, read_traces, read_training_trace};
pub use segments::{EARLIER_SEGMENTS, SAMPLED_TURNS};
pub use trace::{Entry, Format, Note, Rejection, Trace};
pub use write::{TraceWriter, to_record};
