//! The GPUs that `plan` can plan for from another machine.

use std::str::FromStr;

const MIB: u64 = 1 << 20;
/// An H100 has been measured at 798 of its data sheet's 989 TFLOP/s, and at 3.0 of its 3.35 TB/s.
/// The other cards are taken to reach the same shares of theirs.
const SHARE_OF_FLOPS: f64 = 798.0 / 989.0;
const SHARE_OF_BANDWIDTH: f64 = 3.0 / 3.35;

#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub name: &'static str,
    /// As CUDA reports it, which is a little less than the size that the card is sold under.
    pub memory_bytes: u64,
    /// Floating-point operations a second, in dense bf16 products.
    pub flops: f64,
    /// The bytes that it reads a second.
    pub bandwidth: f64,
    pub has_fp8_products: bool,
}

const H100: Card = Card {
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

    /// A card's name, or a size in GiB for a card with an H100's speed.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(gib @ 1..) = text.parse::<u16>() {
            return Ok(Self { memory_bytes: u64::from(gib) << 30, ..H100 });
        }
        let named =
            [H100, H200, A100, L4].into_iter().find(|it| it.name.eq_ignore_ascii_case(text));
        named.ok_or("it must be h100, h200, a100, l4, or a size in GiB such as 80")
    }
}
