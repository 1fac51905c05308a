//! The crate's integration tests, as one program so that they are linked once.

mod backends;
mod engine;
mod kernels;
mod loading;
mod memory_plan;
mod rollout;
mod sampler;
mod sampling_footprint;
