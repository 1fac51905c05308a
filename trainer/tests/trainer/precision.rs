//! Gradients in bf16, NF4 and fp8 stay near the reference gradients.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use arc_model::{Decoder, Precision, Quantization, Runtime};
use arc_trainer::TrainerSettings;

use crate::reference::{QWEN3, SMOLLM2, step, variant_loss};

#[test]
fn bf16_gradients_stay_near_those_of_fp32() {
    let decoder = QWEN3.decoder(Precision::Bf16);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    step(&mut trainer, &QWEN3.samples("sft"), 0.0);
    assert!(QWEN3.gradient_error("sft", &trainer) < 0.1);
}

#[test]
fn nf4_in_bf16_stays_near_nf4_in_fp32() {
    let decoder = QWEN3.varied_decoder(Precision::Bf16, Quantization::Nf4, None);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let update = step(&mut trainer, &QWEN3.samples("sft"), 0.0);

    assert!((update.loss - variant_loss("nf4")).abs() < 0.02);
    assert!(QWEN3.gradient_error("nf4", &trainer) < 0.1);
}

/// The reference rounds as the trainer does in the forward pass, and not at all in the backward
/// pass.
#[test]
fn fp8_follows_torchs_rounding() {
    let decoder = QWEN3.varied_decoder(Precision::Fp32, Quantization::Fp8, None);
    let mut trainer = QWEN3.trainer(&decoder, TrainerSettings::default());
    let update = step(&mut trainer, &QWEN3.samples("sft"), 0.0);

    // The loss comes first, because computing the variants also writes their gradients.
    let loss_error = update.loss - variant_loss("fp8");
    let error_from_fp8 = QWEN3.gradient_error("fp8", &trainer);
    let error_from_fp32 = QWEN3.gradient_error("sft", &trainer);
    eprintln!(
        "fp8: the loss differs by {loss_error:.1e}, gradients by {error_from_fp8:.3}, from fp32 \
         {error_from_fp32:.3}"
    );
    assert!(loss_error.abs() < 1e-2);
    assert!(error_from_fp8 < 0.1);
    assert!(error_from_fp8 < error_from_fp32 / 2.0);
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn with_our_cpu_kernels_bf16_is_as_near_to_fp32_as_without_them() {
    let gradient_error = |runtime: Runtime, recompute| {
        let decoder = Decoder::load(Path::new(SMOLLM2.model()), runtime).unwrap();
        let settings = TrainerSettings { recompute, ..Default::default() };
        let mut trainer = SMOLLM2.trainer(&decoder, settings);
        step(&mut trainer, &SMOLLM2.samples("sft"), 0.0);
        SMOLLM2.gradient_error("sft", &trainer)
    };

    let runtime = Runtime::detect(Precision::Bf16);
    let plain_error = gradient_error(runtime.without_kernels(), true);
    for recompute in [true, false] {
        let kernel_error = gradient_error(runtime, recompute);
        eprintln!(
            "bf16 gradients differ by {kernel_error:.3} with kernels, and by {plain_error:.3} without"
        );
        assert!(kernel_error < 1.5 * plain_error);
        assert!(kernel_error < 0.2);
    }
}
