//! Models behind HTTP.
//!
//! - Sampling servers (vLLM and SGLang) sample the student, with token ids in and out. [`Launch`]
//!   starts the servers, a [`Pool`] spreads episodes over them, and each [`Version`] of the LoRA
//!   adapter is loaded under a name of its own.
//! - A [`Teacher`] is a model behind an OpenAI-style API. It gets text, or Harmony's token ids.
//! - A [`ScoringServer`] writes nothing. It scores the student's tokens for on-policy distillation.
//!
//! This module knows nothing of weights or training.

mod api;
mod environment;
mod http;
mod keys;
mod launch;
mod policies;
mod pool;
mod scoring;
mod server;
mod session;
mod settings;
mod supervisor;
mod teacher;
mod version;

pub use api::{Sampled, SamplingParams, ServerApi};
pub use launch::{Launch, Launched};
pub use policies::Latest;
pub use pool::Pool;
pub use scoring::{ScoringEndpoint, ScoringServer};
pub use server::Base;
pub use settings::{BaseDifference, ServerSettings};
pub use teacher::{Teacher, TeacherApi, TeacherSettings, Usage, harmony};
pub use version::Version;
