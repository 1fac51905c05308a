//! The bytes that the sampler holds in its cache and moves in a step, at Qwen3-14B's widths.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use arc_model::{
    Answer, CacheDtype, Footprint, KernelChoice, LoraSettings, ModelConfig, Precision,
    PythonBackbone, Quantization, Runtime,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tch::Tensor;

const LORA: LoraSettings = LoraSettings { rank: 32, alpha: 32 };

/// What `tests/test_decoding_work.py` counts on the null GPU, for a model of two layers.
#[derive(Debug, Deserialize)]
struct Counted {
    quantization: Quantization,
    kernels: KernelChoice,
    /// A step of one token.
    decoding_bytes: u64,
    /// A step of 279 tokens.
    prefill_bytes: Option<u64>,
}

/// Nothing is allocated, so no GPU is needed.
fn on_gpu(kernels: KernelChoice) -> Runtime {
    Runtime::new(Precision::Bf16, Some(0)).with_kernels(kernels)
}

#[test]
fn an_fp8_cache_takes_a_byte_for_each_number_and_two_for_each_head() {
    let config = ModelConfig::qwen3_14b();
    let cache = |cache_dtype| {
        let runtime = on_gpu(KernelChoice::Auto).with_cache_dtype(cache_dtype);
        Footprint { config: &config, runtime }.cache(1000)
    };

    // Each of the 40 layers has eight heads of keys and eight of values, with 128 numbers each.
    assert_eq!(cache(CacheDtype::Auto), 1000 * 40 * 16 * 256);
    assert_eq!(cache(CacheDtype::Fp8), 1000 * 40 * 16 * 130);
}

#[test]
fn the_traffic_of_a_step_is_what_the_null_gpu_counts_apart_from_activations() {
    let mut sizes = json!(ModelConfig::qwen3_14b());
    sizes["num_hidden_layers"] = 2.into();
    let two_layers = ModelConfig::deserialize(sizes).unwrap();
    let cases: Vec<Counted> =
        serde_json::from_str(include_str!("../../../tests/sampling_traffic.json")).unwrap();

    for case in cases {
        let config = two_layers.clone().varied(case.quantization, None);
        let footprint = Footprint { config: &config, runtime: on_gpu(case.kernels) };
        let share_of = |counted: u64, rows: usize| {
            footprint.sampling_traffic(rows, LORA) as f64 / counted as f64
        };

        // The adapter is 0.3% to 1% of these steps. Plain operators also gather the KV cache.
        let least_share = if case.kernels == KernelChoice::Plain { 0.99 } else { 0.998 };
        let share = share_of(case.decoding_bytes, 1);
        assert!((least_share..=1.0).contains(&share), "{share} of {case:?}");

        if let Some(counted) = case.prefill_bytes {
            let share = share_of(counted, 279);
            assert!((0.9..=1.0).contains(&share), "{share} of {case:?}");
        }
    }
}

/// Describes a mixture whose blocks have 8,000 weights, of which a token uses a quarter.
struct Mixture;

impl PythonBackbone for Mixture {
    fn call(&self, _: &str, _: &[&Tensor], _: Value) -> anyhow::Result<Answer> {
        let outline = json!({
            "config": ModelConfig::qwen3_14b(),
            "parameters": 10_000,
            "head_parameters": 1000,
            "block_parameters": 4000,
            "active_parameters": 2000,
            "attention_layers": 2,
            "saved_per_token": 1,
            "matrices": [["a", [1, 3]], ["b", [7, 1]]],
            "peft_targets": {},
        });
        Ok((Vec::new(), outline))
    }
}

#[test]
fn a_mixture_reads_more_of_its_experts_for_more_rows_and_never_its_embedding() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), r#"{"model_type": "mixture"}"#).unwrap();
    let config =
        ModelConfig::for_transformers(folder.path(), &[], || Ok(Arc::new(Mixture))).unwrap();
    let footprint = Footprint { config: &config, runtime: on_gpu(KernelChoice::Auto) };

    // The output layer has 1,000 numbers, and the adapter 320. A second token finds a quarter of
    // its 2,000 weights read already.
    let traffic = [1, 2, 500].map(|rows| footprint.sampling_traffic(rows, LORA));
    assert_eq!(traffic, [2000, 3500, 8000].map(|in_blocks| 2 * (in_blocks + 1320)));
}
