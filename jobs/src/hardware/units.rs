//! Units of memory.

pub(super) const MIB: u64 = 1 << 20;
pub(super) const BYTES_PER_GIB: f64 = (1u64 << 30) as f64;
