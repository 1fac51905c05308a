//! The native backend: Qwen3, Qwen2 and Llama on libtorch. It has fused operations, a backward pass
//! that is written out without autograd, packed sequences and shared prefixes.
//!
//! `layers` holds the weights, and `block` runs one layer. `pack` runs all layers without
//! gradients, and `backprop` runs them with gradients, keeping the activations on a `tape`.

mod backbone;
mod backprop;
pub(crate) mod block;
mod layer_weights;
pub(crate) mod layers;
pub(crate) mod low_rank;
mod pack;
pub(crate) mod rope;
mod tape;
