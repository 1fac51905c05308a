//! Arithmetic about a config's model on one device: how much memory a rank may fill, how much each
//! kind of work takes, and how fast the device is.
//!
//! `plan` prints these estimates. Training and sampling use them to size the activations that are
//! kept and the KV cache.

pub(crate) mod cards;
mod device;
pub(crate) mod largest_pass;
mod memory;
mod sampler_memory;
mod throughput;
mod units;

pub use self::cards::Card;
pub(crate) use self::device::Hardware;
pub use self::memory::Peak;
pub(crate) use self::throughput::Throughput;
