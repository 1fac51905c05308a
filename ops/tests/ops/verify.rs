//! The start-up check, which compares each fused operation with its plain twin.

use std::cell::RefCell;

use arc_ops::{AttentionBackend, Cpu, Norm, Ops, Plain, Shapes, Triton, verified};
use tch::{Device, Kind, Tensor};

const PLAIN: Plain = Plain(AttentionBackend::Flash);

/// The shapes of a model on the CPU that uses every optional operation.
fn shapes(kind: Kind, hidden: i64, inner: i64, heads: [i64; 3]) -> Shapes {
    Shapes {
        hidden,
        inner,
        heads,
        head_norms: true,
        vocabulary: 9984,
        nf4: true,
        fp8: true,
        fp8_cache: false,
        options: (kind, Device::Cpu),
    }
}

/// Runs the check, and returns the resulting operations and the warnings.
fn verify(fused: impl Ops + 'static, shapes: &Shapes) -> (Box<dyn Ops>, Vec<String>) {
    let warnings = RefCell::new(Vec::new());
    let ops = verified(Box::new(fused), shapes, &|warning| warnings.borrow_mut().push(warning));
    (ops, warnings.take())
}

#[track_caller]
fn assert_passes(fused: impl Ops + 'static, shapes: &Shapes) {
    let (_, warnings) = verify(fused, shapes);
    assert!(warnings.is_empty(), "{warnings:?}");
}

#[test]
fn sound_operations_pass_at_the_widths_of_qwen3_14b_and_at_odd_ones() {
    for kind in [Kind::Float, Kind::BFloat16] {
        let qwen3_14b = shapes(kind, 5120, 17408, [40, 8, 128]);
        let odd = shapes(kind, 72, 50, [3, 1, 6]);
        for shapes in [qwen3_14b, odd, Shapes { fp8_cache: true, ..odd }] {
            assert_passes(PLAIN, &shapes);
            if let Some(cpu) = Cpu::detect(kind, PLAIN) {
                assert_passes(cpu, &shapes);
            }
        }
    }
}

/// This process has no Python, so no Triton kernel is registered and every call to one fails.
#[test]
fn each_operation_that_fails_is_named_and_its_twin_runs() {
    let (ops, warnings) = verify(Triton(PLAIN), &shapes(Kind::Float, 64, 96, [4, 2, 16]));

    let names = [
        "RMSNorm",
        "rotary embedding",
        "SwiGLU",
        "log-softmax",
        "AdamW",
        "token sampling",
        "paged attention",
        "NF4 expansion",
        "FP8",
        "NF4 product",
        "LoRA product",
    ];
    assert_eq!(warnings.len(), names.len());
    for (warning, name) in warnings.iter().zip(names) {
        assert!(warning.starts_with(&format!("the fused {name}")), "{warning}");
        assert!(warning.contains("arc_train::"), "{warning}");
    }

    // The root mean square of this row is 5.
    let x = Tensor::from_slice(&[1f32, 7.0]).unsqueeze(0);
    let weight = Tensor::from_slice(&[1f32, 10.0]);
    let normed = ops.rms_norm(&x, Norm { weight: &weight, eps: 0.0 });
    assert!(normed.allclose(&Tensor::from_slice(&[0.2f32, 14.0]), 1e-6, 0.0, false));
}
