//! A model behind an API, as a policy. It writes text, which the episode counts in the student's
//! tokens.

mod client;
mod dialect;
pub mod harmony;
mod ledger;
mod probe;
mod requests;
mod settings;

pub use client::Teacher;
pub use ledger::Usage;
pub use settings::{TeacherApi, TeacherSettings};
