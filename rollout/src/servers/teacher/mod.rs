//! A model behind an OpenAI-style API, as a policy. The teacher writes text, which the episode loop
//! then counts in the student's tokens.
//!
//! A turn passes through these files: `dialogue` holds one episode's state, `client` looks in the
//! `ledger` for a reply that is already paid for, `requests` builds the request, `endpoint` sends
//! it with retries, and `replies` reads the response.

mod chat_api;
mod client;
mod dialect;
mod dialogue;
mod endpoint;
pub mod harmony;
mod history;
mod json;
mod ledger;
mod probe;
mod replies;
mod requests;
mod responses_api;
mod settings;

pub use client::Teacher;
pub use ledger::Usage;
pub use settings::{TeacherApi, TeacherSettings};
