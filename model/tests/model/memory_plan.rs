//! What the memory plan chooses for Qwen3-14B, and what that costs in arithmetic.
#![allow(clippy::unwrap_used)]

use arc_model::{
    Flops, Footprint, KernelChoice, LoraSettings, MemoryBudget, MemoryPlan, ModelConfig, Precision,
    Runtime, SavedTensors, Workload,
};
use arc_testkit::shared;

const GIB: u64 = 1 << 30;
const LORA: LoraSettings = LoraSettings { rank: 32, alpha: 32 };

fn qwen3_14b() -> Option<ModelConfig> {
    Some(ModelConfig::load(&shared("qwen3")?).unwrap())
}

fn on_gpu(config: &ModelConfig, device_gib: u64, host_gib: u64) -> Footprint<'_> {
    let budget = MemoryBudget::new(device_gib * GIB, host_gib * GIB);
    let runtime = Runtime::new(Precision::Bf16, Some(0)).with_kernels(KernelChoice::Auto);
    Footprint { config, runtime: runtime.with_memory_budget(Some(budget)) }
}

fn sample(tokens: usize) -> Workload {
    Workload { tokens, targets: tokens / 3, longest: tokens, prefix: 0, keep: SavedTensors::Input }
}

#[test]
fn products_go_first_then_the_host_fills_and_attention_is_recomputed_last() {
    let Some(config) = qwen3_14b() else { return };
    let plan = |tokens, host_gib| {
        let plan = on_gpu(&config, 42, host_gib).plan(&sample(tokens), LORA, None);
        (plan.without_products, plan.on_host, plan.without_attention)
    };
    // For a token, a layer's input and attention take 20 KiB, and its products 92 KiB more.
    // In all 40 layers that is 35 GiB at 8,192 tokens. At 32,768 the former take 25 GiB.
    assert_eq!(plan(8192, 64), (0, 0, 0));
    assert!(matches!(plan(32_768, 64), (35..40, 0, 0)));
    assert!(matches!(plan(65_536, 64), (40, 1..40, 0)));
    assert!(matches!(plan(65_536, 0), (40, 0, 1..40)));
}

#[test]
fn if_nothing_fits_attention_is_not_recomputed_for_no_gain() {
    let Some(config) = qwen3_14b() else { return };
    let plan = on_gpu(&config, 0, 64).plan(&sample(8192), LORA, None);
    // The backward pass starts with the last two layers on the device, so offloading those gains
    // nothing either.
    assert_eq!((plan.without_products, plan.on_host, plan.without_attention), (40, 38, 0));
}

#[test]
fn a_plan_stays_within_its_budget_and_more_memory_never_recomputes_more() {
    let Some(config) = qwen3_14b() else { return };
    let flops = Flops::new(&config, Some(LORA));
    for (tokens, host_gib) in [(5000, 0), (20_001, 4), (40_960, 8), (40_960, 100)] {
        let mut most = f64::INFINITY;
        for device_gib in 18..200 {
            let footprint = on_gpu(&config, device_gib, host_gib);
            let plan = footprint.plan(&sample(tokens), LORA, None);
            let pass = footprint.pass(&sample(tokens), LORA, [plan; 2]);
            assert!(pass.kept + pass.working <= device_gib * GIB, "{tokens} in {device_gib} GiB");
            assert!(pass.on_host <= host_gib * GIB);
            assert!(flops.recomputed(plan, 0, tokens) <= most);
            most = flops.recomputed(plan, 0, tokens);
        }
        assert_eq!(most, 0.0);
    }
}

#[test]
fn without_a_budget_every_layer_does_as_the_settings_say() {
    let Some(config) = qwen3_14b() else { return };
    let footprint = Footprint { config: &config, runtime: Runtime::new(Precision::Bf16, Some(0)) };
    let plan = |keep| footprint.plan(&Workload { keep, ..sample(100) }, LORA, None);
    assert_eq!(plan(SavedTensors::Activations), MemoryPlan::default());
    assert_eq!(
        (plan(SavedTensors::Input).without_attention, plan(SavedTensors::Input).on_host),
        (40, 0)
    );
    assert_eq!(plan(SavedTensors::InputOnHost).on_host, 40);
}

#[test]
fn the_least_arithmetic_follows_from_the_published_sizes() {
    let Some(config) = qwen3_14b() else { return };
    // 13.2 billion frozen weights in the layers, 128 million in the adapter, and 778 in the head.
    let per_token = 4.0 * 13.212e9 + 6.0 * 128.45e6 + 4.0 * 777.9e6 / 3.0;
    let attention = 12.0 * 40.0 * 5120.0 * 9000.0 / 2.0;
    let flops = Flops::new(&config, Some(LORA));
    assert!((flops.training(0, 9000, 3000) / 9000.0 / (per_token + attention) - 1.0).abs() < 1e-3);
    assert_eq!(flops.training(0, 700, 0) + flops.training(700, 300, 9), flops.training(0, 1000, 9));
}
