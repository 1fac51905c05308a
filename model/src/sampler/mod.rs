//! The built-in sampler. An [`Engine`] on the model's thread serves the threads that play episodes.
//!
//! Each back end brings a generator: `paged` or `batched`. In the first, `scheduler` decides each step's
//! tokens and knows no tensor, and `runner` computes them.

pub(crate) mod batched;
mod drafts;
mod engine;
pub(crate) mod generator;
mod graphs;
mod handle;
pub(crate) mod paged;
mod pages;
mod runner;
mod scheduler;
#[cfg(test)]
mod scheduler_tests;
mod settings;
mod stats;
mod truncation;
mod weights;

pub use self::engine::Engine;
pub use self::handle::{Completion, Request, Sampler};
pub use self::settings::{EngineSettings, Sampling};
pub use self::stats::EngineStats;
pub use self::truncation::Truncation;
