//! Decides, for one micro-batch, what each layer saves for the backward pass and where.

use crate::adapter::LoraSettings;
use crate::memory::{Footprint, Workload};
use crate::memory_plan::MemoryPlan;

impl Footprint<'_> {
    /// The plan that recomputes least within the runtime's memory budget, or the plan that needs
    /// the least memory if none fits. Without a budget, every layer saves `work.keep`.
    ///
    /// `prefix` is the plan of a prefix that has already run. Without it, the result is meant for
    /// both the prefix and the rows.
    pub fn plan(
        &self,
        work: &Workload,
        lora: LoraSettings,
        prefix: Option<MemoryPlan>,
    ) -> MemoryPlan {
        let Some(budget) = self.runtime.memory_budget() else {
            return MemoryPlan::uniform(work.keep, self.config);
        };
        let memory = |plan: MemoryPlan| self.pass(work, lora, [prefix.unwrap_or(plan), plan]);
        let fits_host = |plan: MemoryPlan| memory(plan).on_host <= budget.host_bytes;
        let layers = self.config.num_hidden_layers as usize;

        let mut smallest = MemoryPlan::default();
        let mut smallest_bytes = u64::MAX;
        for plan in plans_from_fastest(layers, &fits_host) {
            let bytes = memory(plan).on_device();
            if bytes <= budget.device_bytes {
                return plan;
            }
            if bytes < smallest_bytes {
                smallest = plan;
                smallest_bytes = bytes;
            }
        }
        smallest
    }
}

/// The candidate plans, from the fastest to the slowest. First more and more layers recompute their
/// matmuls, then more and more are offloaded, and last more and more recompute attention.
/// Offloading comes before recomputing attention because its copies overlap with computing.
fn plans_from_fastest(
    layers: usize,
    fits_host: &impl Fn(MemoryPlan) -> bool,
) -> impl Iterator<Item = MemoryPlan> {
    // `plan` with 1, 2, ... layers offloaded, for as long as the host has room.
    let offloaded = move |plan: MemoryPlan| {
        (1..=layers)
            .map(move |on_host| MemoryPlan { on_host, ..plan })
            .take_while(move |plan| fits_host(*plan))
    };
    let no_matmuls_saved = MemoryPlan { without_products: layers, ..MemoryPlan::default() };

    let recomputing_matmuls = (0..=layers)
        .map(|without_products| MemoryPlan { without_products, ..MemoryPlan::default() });
    let offloading = offloaded(no_matmuls_saved);
    let recomputing_attention = (1..=layers).map(move |without_attention| {
        let plan = MemoryPlan { without_attention, ..no_matmuls_saved };
        offloaded(plan).last().unwrap_or(plan)
    });
    recomputing_matmuls.chain(offloading).chain(recomputing_attention)
}
