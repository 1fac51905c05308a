//! A checkpoint's `state.json`: how far its stage had come, and on which inputs.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) const STATE: &str = "state.json";

/// How far a stage has come. With the seed, this decides all that it draws next, so there is no
/// other random state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrainerState {
    /// The last step that is done.
    pub step: u64,
    /// What RL knows of each task.
    pub curriculum: Map<String, Value>,
    /// The state of RL's entropy floor, if it has one.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub entropy_floor: Value,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) format_version: u64,
    pub(crate) position: TrainerState,
    /// See [`crate::inputs`].
    pub(crate) inputs: Map<String, Value>,
}
