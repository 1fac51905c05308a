//! The CPU kernels' product with packed weights.
#![allow(clippy::unwrap_used)]

use arc_ops::{AttentionBackend, Cpu, Ops, Plain};
use tch::{Device, Kind, Tensor};

/// A bf16 matrix of irregular numbers from -1 to 1.
fn irregular(rows: i64, columns: i64) -> Tensor {
    let indices = Tensor::arange(rows * columns, (Kind::Float, Device::Cpu));
    indices.square().sin().view([rows, columns]).to_kind(Kind::BFloat16)
}

#[test]
#[ignore = "needs AVX-512 with bf16"]
fn a_packed_product_does_not_round_a_small_addend_away() {
    let cpu = Cpu::detect(Kind::BFloat16, Plain(AttentionBackend::Flash)).unwrap();
    let x = irregular(200, 64);
    let packed = cpu.pack_matrix(&irregular(96, 64)).unwrap();
    // Most results are above 1, where this addend is at most an eighth of bf16's last bit.
    let addend = Tensor::full([200, 96], 1.0 / 1024.0, (Kind::BFloat16, Device::Cpu));

    let with_addend = packed.apply(&x, Some(addend)).to_kind(Kind::Float);
    let without_addend = packed.apply(&x, None).to_kind(Kind::Float);

    let share_kept = (with_addend - without_addend).mean(None).double_value(&[]) * 1024.0;
    assert!((0.85..1.15).contains(&share_kept), "{share_kept}");
}
