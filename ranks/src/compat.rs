//! Names of earlier releases.

#[deprecated(note = "renamed to `WorkerGroup`")]
pub use crate::worker_group::WorkerGroup as Team;
