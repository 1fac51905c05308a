//! One record, in any format, to one conversation.
//!
//! The JSON formats differ in key names and block types that never collide, and real files mix
//! them. So one reader takes them all, and a format's name is only a finding for the report.

mod agent_logs;
mod assembler;
mod blocks;
mod calls;
mod endings;
mod fields;
mod harmony;
mod harmony_tools;
mod inline;
mod items;
mod layouts;
mod marks;
mod messages;
mod python_literal;
mod record;
mod reply;
mod stateful;
mod tools;
mod xml_calls;

pub(crate) use agent_logs::{LogLine, Session, samples_of};
pub use assembler::UNREAD_FIELDS;
pub use endings::Finish;
pub(crate) use harmony::is_harmony;
pub use layouts::remove_nulls;
pub use marks::media_field;
pub(crate) use record::{Read, Shape, read_record, shape_of};
pub use reply::{ApiReply, read_api_reply};
pub(crate) use stateful::Histories;
pub use xml_calls::Untyped;
