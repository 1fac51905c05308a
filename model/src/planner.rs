//! Decides, for one pass, what each layer saves for the backward pass and where.

use crate::adapter::LoraSettings;
use crate::memory::{Footprint, Workload};
use crate::memory_plan::MemoryPlan;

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
        // Copies overlap with computing, so offloading comes before recomputing attention.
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
