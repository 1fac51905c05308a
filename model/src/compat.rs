//! Names of earlier releases.

#[deprecated(note = "renamed to `SavedTensors`")]
pub use crate::memory_plan::SavedTensors as Keep;
