//! A checkpoint's `state.json`: how far its stage had come, and on which inputs.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) const STATE: &str = "state.json";

/// How far a stage has come. Together with the seed, this determines every later random draw, so
/// a checkpoint needs no state of a random generator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrainerState {
    /// The last step that is done.
    pub step: u64,
    /// What RL has learnt about each task, from which it chooses the next ones.
    pub curriculum: Map<String, Value>,
    /// The state of RL's entropy floor, if it has one.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub entropy_floor: Value,
    /// How long each task's hint is, if RL has hints.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub hints: Value,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CheckpointState {
    pub(crate) format_version: u64,
    pub(crate) position: TrainerState,
    /// See [`crate::inputs`].
    pub(crate) inputs: Map<String, Value>,
}
