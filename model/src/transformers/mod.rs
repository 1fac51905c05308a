//! The transformers backend: any causal language model of transformers, with peft's LoRA.
//!
//! Python (`arc_train.backbone`) runs the model's layers. Batching, the output layer and the
//! adapter's values stay in Rust.

mod backbone;
pub(crate) mod loading;
pub(crate) mod outline;
pub(crate) mod python;
