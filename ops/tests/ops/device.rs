//! The trial at start-up, and copies to the host.
#![allow(clippy::unwrap_used)]

use std::cell::RefCell;

use arc_ops::{AttentionBackend, Cpu, Norm, Offloader, Ops, Plain, Shapes, Triton, verified};
use tch::{Device, Kind, Tensor};

const PLAIN: Plain = Plain(AttentionBackend::Flash);

fn shapes(kind: Kind, [hidden, inner]: [i64; 2], heads: [i64; 3]) -> Shapes {
    let options = (kind, Device::Cpu);
    Shapes {
        hidden,
        inner,
        heads,
        head_norms: true,
        vocabulary: 9984,
        nf4: true,
        fp8: true,
        options,
    }
}

fn tried(fused: impl Ops + 'static, shapes: &Shapes) -> (Box<dyn Ops>, Vec<String>) {
    let warnings = RefCell::new(Vec::new());
    let ops = verified(Box::new(fused), shapes, &|warning| warnings.borrow_mut().push(warning));
    (ops, warnings.take())
}

#[test]
fn sound_operations_pass_at_the_widths_of_qwen3_14b_and_at_odd_ones() {
    for kind in [Kind::Float, Kind::BFloat16] {
        for shapes in [shapes(kind, [5120, 17408], [40, 8, 128]), shapes(kind, [72, 50], [3, 1, 6])]
        {
            assert_eq!(tried(PLAIN, &shapes).1, [""; 0]);
            if let Some(cpu) = Cpu::detect(kind, PLAIN) {
                assert_eq!(tried(cpu, &shapes).1, [""; 0]);
            }
        }
    }
}

/// This process has no Python, so no Triton kernel is registered.
#[test]
fn each_operation_that_fails_is_named_and_its_twin_runs() {
    let (ops, warnings) = tried(Triton(PLAIN), &shapes(Kind::Float, [64, 96], [4, 2, 16]));
    let names = [
        "RMSNorm",
        "rotary embedding",
        "SwiGLU",
        "log-softmax",
        "AdamW",
        "paged attention",
        "NF4 expansion",
        "FP8",
    ];
    assert_eq!(warnings.len(), names.len());
    for (warning, name) in warnings.iter().zip(names) {
        assert!(warning.starts_with(&format!("the fused {name}")), "{warning}");
        assert!(warning.contains("arc_train::"), "{warning}");
    }
    let [x, weight] = [[1f32, 7.0], [1.0, 10.0]].map(|row| Tensor::from_slice(&row));
    let normed = ops.rms_norm(&x.unsqueeze(0), Norm { weight: &weight, eps: 0.0 });
    assert!(normed.allclose(&Tensor::from_slice(&[0.2f32, 14.0]), 1e-6, 0.0, false));
}

#[test]
fn a_tensor_of_several_pieces_comes_back_from_the_host_as_it_was() {
    let numbers = Tensor::arange(3 * 3_000_001, (Kind::Int64, Device::cuda_if_available()));
    let mut tensor = numbers.view([3, -1]).copy();
    let mut offloader = Offloader::new(&tensor);
    let on_host = offloader.to_host(&tensor);
    offloader.wait();
    let _ = tensor.zero_();
    let back = offloader.to_device(&on_host);
    offloader.wait();
    assert!(back.equal(&numbers.view([3, -1])));
}

#[test]
fn a_packed_product_does_not_round_a_small_addend_away() {
    let Some(cpu) = Cpu::detect(Kind::BFloat16, PLAIN) else { return };
    let wave = |count: i64| Tensor::arange(count, (Kind::Float, Device::Cpu)).square().sin();
    let [x, matrix] =
        [200, 96].map(|rows| wave(rows * 64).view([rows, 64]).to_kind(Kind::BFloat16));
    let packed = cpu.pack_matrix(&matrix).unwrap();
    // Most results are above 1, where this is at most an eighth of the last bit.
    let small = Tensor::full([200, 96], 1.0 / 1024.0, (Kind::BFloat16, Device::Cpu));
    let [with, without] =
        [Some(small), None].map(|onto| packed.apply(&x, onto).to_kind(Kind::Float));
    let gained = (with - without).mean(None).double_value(&[]) * 1024.0;
    assert!((0.85..1.15).contains(&gained), "{gained}");
}
