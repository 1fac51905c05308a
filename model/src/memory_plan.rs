use serde::Serialize;

use crate::config::ModelConfig;

/// What every layer saves for the backward pass. All but the first are gradient checkpointing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedTensors {
    /// The results of its products and of attention, so that none is recomputed.
    Activations,
    /// Its input, from which it runs again.
    Input,
    /// The same, in the host's memory.
    InputOnHost,
}

/// How many layers recompute or offload. They are always the first ones: the last layers go
/// backward first, so their memory is free again by the time that recomputing needs room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct MemoryPlan {
    /// These keep their input and attention's result, and recompute three of their four products.
    pub without_products: usize,
    /// Those of them that keep only their input, and so recompute attention too.
    pub without_attention: usize,
    /// Those of them whose tensors wait in the host's memory.
    pub on_host: usize,
}

/// The memory that training may fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryBudget {
    /// For activations and temporaries: the device's, less the weights and the optimiser's state.
    pub device_bytes: u64,
    /// For offloaded activations.
    pub host_bytes: u64,
}

impl MemoryBudget {
    /// With no `host_bytes`, nothing is offloaded.
    pub fn new(device_bytes: u64, host_bytes: u64) -> Self {
        Self { device_bytes, host_bytes }
    }
}

impl MemoryPlan {
    pub fn uniform(keep: SavedTensors, config: &ModelConfig) -> Self {
        let all_if = |applies: bool| if applies { config.num_hidden_layers as usize } else { 0 };
        let recomputed = all_if(keep != SavedTensors::Activations);
        let on_host = all_if(keep == SavedTensors::InputOnHost);
        Self { without_products: recomputed, without_attention: recomputed, on_host }
    }
}
