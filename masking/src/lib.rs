//! Chat formats: a conversation to token ids with a role for each, and sampled ids back to a
//! turn. Each family of models has its own, which is chosen from the model's chat template.
//!
//! Roles come from how the text is built, never from searching it for markers, and content can
//! never become a control token. This crate needs a tokenizer and knows nothing of weights or ARC.

mod families;
mod family;
mod format;
mod jinja;
mod model_template;
mod parse;
mod recognition;
mod response_template;
mod tokens;
mod vocabulary;

pub use families::CHAT_TEMPLATE;
pub use family::ChatFamily;
pub use format::ChatFormat;
pub use parse::Parsed;
pub use tokens::{Role, Tokens};
