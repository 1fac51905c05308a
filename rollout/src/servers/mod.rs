//! Models behind HTTP. vLLM and SGLang sample the student, token ids in and out, with each version
//! of the adapter loaded under a name of its own. Teachers get text, or Harmony's token ids.
//!
//! This crate launches servers, and retries while they are down. It knows nothing of weights or
//! training.

mod api;
mod environment;
mod http;
mod launch;
mod policies;
mod pool;
mod server;
mod settings;
mod teacher;

pub use api::{Sampled, SamplingParams, ServerApi};
pub use launch::{Launch, Launched};
pub use policies::Latest;
pub use pool::{Pool, Version};
pub use server::Base;
pub use settings::{BaseDifference, ServerSettings};
pub use teacher::{Teacher, TeacherApi, TeacherSettings, Usage, harmony};
