//! What the memory plan chooses for Qwen3-14B, and what each plan costs in FLOPs.
#![allow(clippy::unwrap_used)]

use arc_model::{
    Flops, Footprint, KernelChoice, LoraSettings, MemoryBudget, MemoryPlan, ModelConfig, Precision,
    Runtime, SavedTensors, Workload,
};
use arc_testkit::shared;

const GIB: u64 = 1 << 30;
const LORA: LoraSettings = LoraSettings { rank: 32, alpha: 32 };

fn qwen3_14b() -> ModelConfig {
    ModelConfig::load(&shared("qwen3")).unwrap()
}

/// The model on a GPU with that memory budget. Nothing is allocated, so no GPU is needed.
fn on_gpu(config: &ModelConfig, device_gib: u64, host_gib: u64) -> Footprint<'_> {
    let budget = MemoryBudget::new(device_gib * GIB, host_gib * GIB);
    let runtime = Runtime::new(Precision::Bf16, Some(0)).with_kernels(KernelChoice::Auto);
    Footprint { config, runtime: runtime.with_memory_budget(Some(budget)) }
}

/// A micro-batch of one sample, a third of whose tokens are trained on.
fn sample(tokens: usize) -> Workload {
    Workload { tokens, targets: tokens / 3, longest: tokens, prefix: 0, keep: SavedTensors::Input }
}

#[test]
#[ignore = "needs ../shared"]
fn matmuls_are_recomputed_first_then_the_host_fills_and_attention_is_recomputed_last() {
    let config = qwen3_14b();
    let plan = |tokens, host_gib| on_gpu(&config, 42, host_gib).plan(&sample(tokens), LORA, None);

    // For one token, a layer's input and attention output take 20 KiB, and its matmuls' outputs
    // take 92 KiB more. Over 40 layers, all of that is 35 GiB at 8,192 tokens. At 32,768 tokens,
    // the inputs and attention outputs alone take 25 GiB.
    assert_eq!(
        plan(8192, 64),
        MemoryPlan { without_products: 0, on_host: 0, without_attention: 0 }
    );
    assert!(matches!(
        plan(32_768, 64),
        MemoryPlan { without_products: 35..40, on_host: 0, without_attention: 0 }
    ));
    assert!(matches!(
        plan(65_536, 64),
        MemoryPlan { without_products: 40, on_host: 1..40, without_attention: 0 }
    ));
    assert!(matches!(
        plan(65_536, 0),
        MemoryPlan { without_products: 40, on_host: 0, without_attention: 1..40 }
    ));
}

#[test]
#[ignore = "needs ../shared"]
fn if_nothing_fits_attention_is_not_recomputed_for_no_gain() {
    let config = qwen3_14b();
    let plan = on_gpu(&config, 0, 64).plan(&sample(8192), LORA, None);
    // The backward pass starts with the last two layers on the device, so offloading those gains
    // nothing either.
    assert_eq!(plan, MemoryPlan { without_products: 40, on_host: 38, without_attention: 0 });
}

#[test]
#[ignore = "needs ../shared"]
fn a_plan_stays_within_its_budget_and_more_memory_never_recomputes_more() {
    let config = qwen3_14b();
    let flops = Flops::new(&config, Some(LORA));
    for (tokens, host_gib) in [(5000, 0), (20_001, 4), (40_960, 8), (40_960, 100)] {
        let mut recomputed_with_less_memory = f64::INFINITY;
        for device_gib in 18..200 {
            let footprint = on_gpu(&config, device_gib, host_gib);
            let plan = footprint.plan(&sample(tokens), LORA, None);
            let pass = footprint.pass(&sample(tokens), LORA, [plan; 2]);
            assert!(pass.kept + pass.working <= device_gib * GIB, "{tokens} in {device_gib} GiB");
            assert!(pass.on_host <= host_gib * GIB);

            let recomputed = flops.recomputed(plan, 0, tokens);
            assert!(recomputed <= recomputed_with_less_memory);
            recomputed_with_less_memory = recomputed;
        }
        assert_eq!(recomputed_with_less_memory, 0.0);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn without_a_budget_every_layer_does_as_the_settings_say() {
    let config = qwen3_14b();
    let footprint = Footprint { config: &config, runtime: Runtime::new(Precision::Bf16, Some(0)) };
    let plan = |keep| footprint.plan(&Workload { keep, ..sample(100) }, LORA, None);
    assert_eq!(plan(SavedTensors::Activations), MemoryPlan::default());
    assert_eq!(plan(SavedTensors::Input).without_attention, 40);
    assert_eq!(plan(SavedTensors::Input).on_host, 0);
    assert_eq!(plan(SavedTensors::InputOnHost).on_host, 40);
}

#[test]
#[ignore = "needs ../shared"]
fn training_flops_follow_from_the_published_sizes() {
    let config = qwen3_14b();
    let flops = Flops::new(&config, Some(LORA));

    // The layers have 13.2 billion frozen weights, the adapter 128 million, and the output layer
    // 778 million. A third of the tokens need logits.
    let matmuls_per_token = 4.0 * 13.212e9 + 6.0 * 128.45e6 + 4.0 * 777.9e6 / 3.0;
    let attention_per_token = 12.0 * 40.0 * 5120.0 * 9000.0 / 2.0;
    let per_token = flops.training(0, 9000, 3000) / 9000.0;
    assert!((per_token / (matmuls_per_token + attention_per_token) - 1.0).abs() < 1e-3);

    // A prefix and its continuation cost as much as the whole sequence.
    assert_eq!(flops.training(0, 700, 0) + flops.training(700, 300, 9), flops.training(0, 1000, 9));
}
