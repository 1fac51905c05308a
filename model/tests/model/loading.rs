//! Loading configs and weights, both sound and broken.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use arc_data::files::{is_bad_input, read_json, write_json};
use arc_model::{Decoder, ModelConfig, Precision, Runtime};
use arc_testkit::{shared, smollm2};
use serde_json::{Value, json};

/// The cause with which loading the folder's model fails. The failure must count as bad input.
fn refusal(folder: &Path) -> String {
    let error = Decoder::load(folder, Runtime::detect(Precision::Bf16)).err().unwrap();
    assert!(is_bad_input(&error));
    error.root_cause().to_string()
}

/// The [`refusal`] of SmolLM2 with one key of its config changed.
fn refusal_with_config_key(key: &str, value: Value) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut config: Value = read_json(&smollm2().join("config.json")).unwrap();
    config[key] = value;
    write_json(&folder.path().join("config.json"), &config).unwrap();

    let weights = folder.path().join("model.safetensors");
    std::os::unix::fs::symlink(smollm2().join("model.safetensors"), weights).unwrap();
    refusal(folder.path())
}

#[test]
fn missing_or_truncated_weights_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(smollm2().join("config.json"), folder.path().join("config.json")).unwrap();
    let message = refusal(folder.path());
    assert!(message.contains("has no weights"), "{message}");

    // The file announces a header of 64 bytes, and ends after the first of them.
    fs::write(folder.path().join("model.safetensors"), b"\x40\0\0\0\0\0\0\0{").unwrap();
    let message = refusal(folder.path());
    assert!(message.contains("cannot read"), "{message}");
}

#[test]
fn what_is_not_implemented_or_does_not_fit_is_refused_by_name() {
    let cases = [
        ("model_type", json!("qwen3_moe"), "the architecture `qwen3_moe` is not supported"),
        ("attention_bias", json!(true), "`attention_bias` is not supported"),
        ("hidden_act", json!("gelu"), "the activation `gelu`"),
        ("rope_scaling", json!({"type": "linear"}), "`linear` position scaling"),
        ("rope_parameters", json!({"rope_type": "llama3"}), "`llama3` position scaling"),
        ("rope_scaling", json!({"type": "yarn", "factor": 2, "mscale": 1}), "YaRN with `mscale`"),
        ("quantization_config", json!({"bits": 4}), "a quantised checkpoint"),
        ("num_key_value_heads", json!(0), "its sizes are impossible"),
        ("vocab_size", json!(49152.5), "config.json: vocab_size: "),
        (
            "intermediate_size",
            json!(100),
            "gate_proj.weight has the shape [1536, 576], not [100, 576]",
        ),
        ("tie_word_embeddings", json!(false), "lm_head.weight is missing"),
    ];
    for (key, value, expected) in cases {
        let message = refusal_with_config_key(key, value);
        assert!(message.contains(expected), "{key}: {message}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_real_qwen3_14b_config_has_the_published_size() {
    let folder = shared("qwen3");
    let config = ModelConfig::load(&folder).unwrap();
    assert_eq!(config.positions(), 40_960);
    // The model card says 14.8B.
    assert_eq!((config.parameters() as f64 / 1e8).round(), 148.0);
}
