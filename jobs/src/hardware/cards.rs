//! The GPU models that `plan --gpu` knows, so that a run can be planned on another machine.

use std::str::FromStr;

use super::units::MIB;

/// An H100 has been measured at 798 of its data sheet's 989 TFLOP/s, and at 3.0 of its 3.35 TB/s.
/// The other cards are taken to reach the same shares of their data sheets' figures.
const SHARE_OF_FLOPS: f64 = 798.0 / 989.0;
const SHARE_OF_BANDWIDTH: f64 = 3.0 / 3.35;

/// A GPU model, with the speeds that it reaches in practice.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub name: &'static str,
    /// The memory that CUDA reports, which is a little less than the advertised size.
    pub memory_bytes: u64,
    /// FLOP/s in dense bf16 matrix products.
    pub flops: f64,
    /// Memory bandwidth, in bytes per second.
    pub bandwidth: f64,
    /// Whether the card can multiply fp8 matrices.
    pub has_fp8_products: bool,
}

pub(crate) const H100: Card = Card {
    name: "H100",
    memory_bytes: 81_079 * MIB,
    flops: 989e12 * SHARE_OF_FLOPS,
    bandwidth: 3.35e12 * SHARE_OF_BANDWIDTH,
    has_fp8_products: true,
};
const H200: Card = Card {
    name: "H200",
    memory_bytes: 143_167 * MIB,
    bandwidth: 4.8e12 * SHARE_OF_BANDWIDTH,
    ..H100
};
/// The SXM card with 80 GB.
const A100: Card = Card {
    name: "A100",
    memory_bytes: 81_152 * MIB,
    flops: 312e12 * SHARE_OF_FLOPS,
    bandwidth: 2.039e12 * SHARE_OF_BANDWIDTH,
    has_fp8_products: false,
};
const L4: Card = Card {
    name: "L4",
    memory_bytes: 22_563 * MIB,
    flops: 121e12 * SHARE_OF_FLOPS,
    bandwidth: 0.3e12 * SHARE_OF_BANDWIDTH,
    has_fp8_products: true,
};

impl FromStr for Card {
    type Err = &'static str;

    /// Parses a card's name, or a size in GiB, which stands for an H100 with that much memory.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(gib @ 1..) = text.parse::<u16>() {
            return Ok(Self { memory_bytes: u64::from(gib) << 30, ..H100 });
        }
        let mut cards = [H100, H200, A100, L4].into_iter();
        let named = cards.find(|card| card.name.eq_ignore_ascii_case(text));
        named.ok_or("it must be h100, h200, a100, l4, or a size in GiB such as 80")
    }
}
