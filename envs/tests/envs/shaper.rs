//! `rl.shaping.function` in its worker process. The `python3` on the path must have `arc_train`.

use std::path::Path;

use anyhow::Result;
use arc_data::files::{hint_of, is_bad_input};
use arc_envs::Shaper;
use arc_rollout::{CancellationToken, Cancelled};
use serde_json::json;

fn load(function: &str, cancellation: &CancellationToken) -> Result<Shaper> {
    let name = format!("{}/tests/envs/shaping_functions.py:{function}", env!("CARGO_MANIFEST_DIR"));
    Shaper::load(&name, Path::new("python3"), cancellation)
}

#[test]
fn every_number_reaches_the_caller_unchanged() {
    let shaper = load("parse", &CancellationToken::default()).unwrap();
    let value = |text: &str| shaper.value(&json!({"number": text})).unwrap();

    assert_eq!(value("0.30000000000000004"), 0.1 + 0.2);
    assert_eq!(value("-inf"), f64::NEG_INFINITY);
    assert!(value("nan").is_nan());
}

#[test]
fn calls_from_several_threads_share_the_functions_state() {
    let shaper = load("count_calls", &CancellationToken::default()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| shaper.value(&json!({})).unwrap());
        }
    });
    assert_eq!(shaper.value(&json!({})).unwrap(), 9.0);
}

#[test]
fn an_exception_is_bad_input_and_the_state_survives_it() {
    let shaper = load("count_calls", &CancellationToken::default()).unwrap();
    assert_eq!(shaper.value(&json!({})).unwrap(), 1.0);

    let error = shaper.value(&json!({"raises": true})).unwrap_err();
    assert!(is_bad_input(&error));
    assert!(error.to_string().contains("ValueError: on purpose"), "{error}");
    assert!(hint_of(&error).unwrap().contains("a number from 0 to 1"));

    assert_eq!(shaper.value(&json!({})).unwrap(), 2.0);
}

#[test]
fn a_missing_function_is_refused_when_it_is_loaded() {
    let error = load("missing", &CancellationToken::default()).err().unwrap();
    assert!(is_bad_input(&error));
    assert!(error.to_string().contains("no attribute 'missing'"), "{error}");
}

#[test]
fn a_crash_is_reported_with_its_exit_status() {
    let shaper = load("exit_process", &CancellationToken::default()).unwrap();
    let error = shaper.value(&json!({})).unwrap_err();
    assert_eq!(error.to_string(), "`rl.shaping.function` ended its process with status 7");
}

#[test]
fn only_a_signal_cancels_a_call() {
    let cancellation = CancellationToken::default();
    let shaper = load("count_calls", &cancellation).unwrap();

    cancellation.cancel(None);
    assert_eq!(shaper.value(&json!({})).unwrap(), 1.0);

    cancellation.reset();
    cancellation.cancel(Some(2));
    assert!(shaper.value(&json!({})).unwrap_err().is::<Cancelled>());
}
