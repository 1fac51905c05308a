//! Conversations, and the formats that teachers, logs and datasets store them in.
//!
//! Whatever is read becomes one [`Conversation`] type or a [`Rejection`] with a true reason.
//! This crate knows nothing of tokens or ARC.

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
pub use reading::{Converter, ReadOptions, read_trace, read_traces};
pub use segments::{EARLIER_SEGMENTS, SAMPLED_TURNS};
pub use trace::{Entry, Format, Note, Rejection, Trace};
pub use write::{TraceWriter, to_record};
