//! Qwen3's chat format: a conversation to token ids with a role for each, and sampled ids back
//! to a turn. Other ChatML models get the same format.
//!
//! Roles come from how the text is built, never from searching it for markers, and content can
//! never become a control token. This crate needs a tokenizer and knows nothing of weights or ARC.

mod parse;
mod render;
mod tokens;
mod vocabulary;

pub use parse::Parsed;
pub use render::{CHAT_TEMPLATE, ChatFormat};
pub use tokens::{Role, Tokens};
