//! Recomputing and offloading activations must not change a single bit of the gradient.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::path::Path;

use arc_model::{
    Backprop, Decoder, EntropyUse, Footprint, MemoryBudget, MemoryPlan, Precision, Row, Runtime,
    SavedTensors, Workload,
};

use crate::reference::{QWEN3, micro_batches_of, step};

#[test]
fn no_memory_budget_changes_a_bit_of_the_gradient() {
    assert_no_budget_changes_the_gradient(Precision::Fp32);
}

#[test]
#[ignore = "takes over a minute without AVX-512 with bf16"]
fn no_memory_budget_changes_a_bit_of_the_gradient_in_bf16() {
    assert_no_budget_changes_the_gradient(Precision::Bf16);
}

fn assert_no_budget_changes_the_gradient(precision: Precision) {
    let longest = QWEN3.samples("sft").pop().unwrap().ids.len();
    let workload =
        Workload { tokens: longest, targets: 732, longest, prefix: 0, keep: SavedTensors::Input };
    let bytes_per_number = Runtime::new(precision, None).bytes_per_number() as u64;

    // The budget grows until no layer recomputes. The size at which that happens depends on the
    // CPU's kernels. A plan is noted as `(without_products, without_attention)`.
    let mut gradients = Vec::new();
    let mut plans = BTreeSet::new();
    for increments in 0..100 {
        let budget = MemoryBudget::new(increments * 150_000 * bytes_per_number, 0);
        let runtime = Runtime::new(precision, None).with_memory_budget(Some(budget));
        let decoder = Decoder::load(Path::new(QWEN3.model()), runtime).unwrap();
        let mut trainer = QWEN3.trainer(&decoder, micro_batches_of(150));
        step(&mut trainer, &QWEN3.samples("grpo"), 0.0);
        gradients.push(trainer.gradient().copy());

        let footprint = Footprint { config: decoder.config(), runtime };
        let plan = footprint.plan(&workload, trainer.adapter().settings(), None);
        plans.insert((plan.without_products, plan.without_attention));
        if plans.contains(&(0, 0)) {
            break;
        }
    }

    assert!([(0, 0), (1, 0), (2, 0)].iter().all(|plan| plans.contains(plan)), "{plans:?}");
    assert!(gradients.iter().all(|gradient| gradient.equal(&gradients[0])));
}

#[test]
fn no_choice_of_layers_that_recompute_or_offload_changes_a_bit_of_the_gradient() {
    let decoder = QWEN3.decoder(Precision::Fp32);
    let adapter = QWEN3.adapter(&decoder);
    let ids: Vec<u32> = (0..90).collect();
    let gradient_under = |plan: MemoryPlan| {
        let gradient = adapter.values().zeros_like();
        let mut backprop = Backprop::new(&decoder, &adapter, &gradient, SavedTensors::Activations);
        backprop.set_plan(plan);
        let mut prefix = backprop.prefix(&ids[..50]);
        let rows = [Row { ids: &ids[50..], targets: vec![7, 39] }];
        backprop.accumulate(&rows, Some(&mut prefix), EntropyUse::None, |logprobs, _| {
            logprobs.sum(None)
        });
        backprop.finish(prefix);
        gradient
    };

    // The default plan keeps all activations.
    let expected = gradient_under(MemoryPlan::default());
    assert!(expected.norm().double_value(&[]) > 0.0);
    for without_products in 1..=3 {
        for without_attention in 0..=without_products {
            for on_host in 0..=without_products {
                let plan = MemoryPlan { without_products, without_attention, on_host };
                assert!(gradient_under(plan).equal(&expected), "{plan:?}");
            }
        }
    }
}
