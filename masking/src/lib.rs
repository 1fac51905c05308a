//! Chat formats and loss masks. [`ChatFormat`] renders a conversation as token ids with a [`Role`]
//! for each, and parses sampled ids back into an assistant turn. The roles give the loss mask.
//! Each family of models has its own format, which is chosen from the model's chat template.
//!
//! A token gets its role while the text is built, never by a search of the finished text for
//! markers, and a message's content can never become a control token. This crate needs a tokenizer,
//! and knows nothing of weights or ARC.
//!
//! Three terms recur. A *turn* is one assistant message, from the end of its header to its stop
//! token. *Context* is everything between turns. A *tag* is a piece of a format's syntax, such as
//! `<think>`, and is a control token if the vocabulary has a token for it.

mod builder;
mod families;
mod family;
mod format;
mod jinja;
mod model_template;
mod parse;
mod probe;
mod recognition;
mod response_template;
mod tokens;
mod vocabulary;

pub use families::CHAT_TEMPLATE;
pub use family::ChatFamily;
pub use format::ChatFormat;
pub use parse::Parsed;
pub use tokens::{Role, Tokens};
