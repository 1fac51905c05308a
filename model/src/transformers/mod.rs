//! Any causal language model of transformers, through peft. Python runs its layers. Batches, the
//! output layer and the adapter's values stay here.

mod backbone;
pub(crate) mod loading;
pub(crate) mod outline;
pub(crate) mod python;
