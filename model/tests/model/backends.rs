//! What a native config tells callers about its backend, and loading without naming the backend.
#![allow(clippy::unwrap_used)]

use arc_model::{Decoder, ModelConfig, NewBackbone, Precision, Runtime};
use arc_testkit::smollm2;

#[test]
fn a_native_model_packs_shares_prefixes_and_quantises_but_is_never_sharded() {
    let config = ModelConfig::qwen3_14b();

    assert_eq!(config.backend_name(), "native");
    assert!(config.packs_sequences());
    assert!(config.shares_prefixes());
    assert!(config.can_be_quantized());
    assert!(!config.can_be_sharded());
    assert_eq!(config.clone().sharded(8), config);
}

#[test]
fn a_native_model_loads_without_python() {
    let no_python: NewBackbone = || anyhow::bail!("this test has no Python");
    let config = ModelConfig::load(smollm2()).unwrap();
    let runtime = Runtime::new(Precision::Bf16, None);

    let (decoder, loaded) =
        Decoder::load_on_backend(smollm2(), config, runtime, no_python).unwrap();

    assert_eq!(loaded.held_bytes, 2 * decoder.config().parameters());
    assert!(loaded.warnings.is_empty());
}
