//! The built-in sampler. An [`Engine`] on the model's thread serves the threads that run rollouts.
//!
//! Each backend brings a `generator`: the native backend has `paged`, and transformers has
//! `batched`. Within `paged`, the `scheduler` chooses each step's tokens and touches no tensor, and
//! the `runner` computes the step.
//!
//! A *slot* holds one episode's context from request to request. A *turn* is the sampling of one
//! request's completion. A *step* is one forward pass over the turns that are running.

pub(crate) mod batched;
mod drafts;
mod dry_run;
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

pub use self::dry_run::{DryRun, StepWork};
pub use self::engine::Engine;
pub use self::handle::{Completion, Request, Sampler};
pub use self::settings::{EngineSettings, Sampling};
pub use self::stats::EngineStats;
pub use self::truncation::Truncation;
