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

pub use conversation::{Conversation, MAX_TEXT_BYTES, Message, ToolCall, ToolResult, Turn};
pub use formats::{ApiReply, Finish, UNREAD_FIELDS, read_api_reply};
pub use python_json::python_json;
pub use reading::{ReadOptions, read_trace, read_traces};
pub use segments::EARLIER_SEGMENTS;
pub use trace::{Entry, Format, Note, Rejection, Trace};
pub use write::{TraceWriter, to_record};
