//! Gradient checkpointing and activation offloading, as data. `planner.rs` chooses a plan, and each
//! backend follows it.

use serde::Serialize;

use crate::config::ModelConfig;

/// What a layer saves for the backward pass. `Input` and `InputOnHost` are gradient checkpointing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedTensors {
    /// The outputs of the layer's matmuls and of attention, so that neither is recomputed.
    Activations,
    /// Only the layer's input, from which the backward pass runs the layer again.
    Input,
    /// Only the layer's input, offloaded to the host's memory.
    InputOnHost,
}

/// How many layers recompute or offload. Each count is of the model's first layers: the backward
/// pass starts with the last layers, so their memory is free by the time that recomputing needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct MemoryPlan {
    /// The layers that drop the outputs of their matmuls, and recompute three of those four. They
    /// keep their input and attention's output.
    pub without_products: usize,
    /// The layers, among `without_products`, that keep only their input and recompute attention
    /// too.
    pub without_attention: usize,
    /// The layers, among `without_products`, whose saved tensors wait in the host's memory.
    pub on_host: usize,
}

impl MemoryPlan {
    /// The plan in which every layer saves `keep`.
    pub fn uniform(keep: SavedTensors, config: &ModelConfig) -> Self {
        let layers = config.num_hidden_layers as usize;
        let checkpointed = Self { without_products: layers, without_attention: layers, on_host: 0 };
        match keep {
            SavedTensors::Activations => Self::default(),
            SavedTensors::Input => checkpointed,
            SavedTensors::InputOnHost => Self { on_host: layers, ..checkpointed },
        }
    }
}

/// The memory that training may fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryBudget {
    /// For activations and temporaries: the device's memory, less the weights and the optimiser's
    /// state.
    pub device_bytes: u64,
    /// For offloaded activations. With 0, nothing is offloaded.
    pub host_bytes: u64,
}

impl MemoryBudget {
    pub fn new(device_bytes: u64, host_bytes: u64) -> Self {
        Self { device_bytes, host_bytes }
    }
}
