//! Decides, for one pass, what each layer keeps for the backward pass and where.

use serde::Serialize;

use crate::adapter::LoraSettings;
use crate::config::ModelConfig;
use crate::memory::{Footprint, Workload};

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

/// How many layers do without something. They are always the first ones: the last layers go
/// backward first, so their memory is free again by the time that recomputing needs room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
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
#[non_exhaustive]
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
    /// Every layer alike.
    pub fn uniform(keep: SavedTensors, config: &ModelConfig) -> Self {
        let all_if = |applies: bool| if applies { config.num_hidden_layers as usize } else { 0 };
        let recomputed = all_if(keep != SavedTensors::Activations);
        let on_host = all_if(keep == SavedTensors::InputOnHost);
        Self { without_products: recomputed, without_attention: recomputed, on_host }
    }
}

impl Footprint<'_> {
    /// The plan that recomputes least within the runtime's budget, or the smallest if none fits.
    /// Without a budget, every layer keeps `work.keep`. `prefix` is the plan of a prefix that has
    /// run already; otherwise the result is for the prefix too.
    pub fn plan(
        &self,
        work: &Workload,
        lora: LoraSettings,
        prefix: Option<MemoryPlan>,
    ) -> MemoryPlan {
        let Some(budget) = self.runtime.memory_budget() else {
            return MemoryPlan::uniform(work.keep, self.config);
        };
        let needs = |plan: MemoryPlan| self.pass(work, lora, [prefix.unwrap_or(plan), plan]);
        let layers = self.config.num_hidden_layers as usize;
        let plan = |without_products, without_attention, on_host| MemoryPlan {
            without_products,
            without_attention,
            on_host,
        };
        // With as many layers on the host as it has room for.
        let offloaded = |without_attention| {
            let plans = (1..=layers).map(move |on_host| plan(layers, without_attention, on_host));
            plans.take_while(|plan| needs(*plan).on_host <= budget.host_bytes)
        };
        // Copies hide behind computing, so offloading comes before recomputing attention.
        let cheapest_first = (0..=layers).map(|count| plan(count, 0, 0)).chain(offloaded(0)).chain(
            (1..=layers).map(|count| offloaded(count).last().unwrap_or(plan(layers, count, 0))),
        );
        let mut smallest = (u64::MAX, MemoryPlan::default());
        for plan in cheapest_first {
            let bytes = needs(plan).on_device();
            if bytes <= budget.device_bytes {
                return plan;
            }
            smallest = std::cmp::min_by_key(smallest, (bytes, plan), |(bytes, _)| *bytes);
        }
        smallest.1
    }
}
