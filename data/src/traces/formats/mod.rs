//! Converts one record, in any known format, to one conversation.
//!
//! The JSON formats differ in key names and block types that never collide, and real files mix
//! them. So one reader accepts them all, and a format's name only appears in reports.
//!
//! Start at `record`, which finds a record's messages. `messages` reads each message and hands the
//! pieces to the `assembler`, which builds the conversation.

mod api_calls;
mod assembler;
mod atif;
mod blocks;
mod calls;
mod columns;
mod endings;
mod fields;
mod harmony;
mod harmony_tools;
mod inline_tags;
mod media;
mod message_search;
mod messages;
mod metadata;
mod null_padding;
mod python_literal;
mod record;
mod reply;
mod responses_items;
mod server_histories;
mod session_logs;
mod shape;
mod tools;
mod training_flags;
mod xml_calls;

pub use assembler::UNREAD_FIELDS;
pub use endings::Finish;
pub(crate) use harmony::is_harmony;
pub use media::media_field;
pub use null_padding::remove_nulls;
pub(crate) use record::{ReadOutcome, read_record};
pub use reply::{ApiReply, read_api_reply};
pub(crate) use server_histories::ServerHistories;
pub(crate) use session_logs::{LogLine, SessionLog, take_inspect_samples};
pub(crate) use shape::{Shape, shape_of};
pub use xml_calls::Untyped;
