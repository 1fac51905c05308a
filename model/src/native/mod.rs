//! Our own decoder: fused operations, a backward pass that is written out, and shared prefixes.

mod backbone;
mod backprop;
pub(crate) mod block;
pub(crate) mod layers;
pub(crate) mod low_rank;
mod pack;
pub(crate) mod rope;
mod tape;
