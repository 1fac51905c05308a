//! Tasks, and the environments in which they are played: puzzles, games, and rows of any dataset.
//!
//! Each kind of task implements [`TaskKind`] and [`Task`], and brings a built-in environment. A user's
//! own prompts, tools and rewards are added around that one. Users' code runs in worker processes,
//! whose Python side is `arc_train.envs`. This crate knows nothing of weights, training or run folders.

mod config;
mod episode;
pub mod games;
mod harness;
mod harness_record;
mod kind;
mod kinds;
mod leaks;
mod loaded;
mod preamble;
pub mod puzzles;
mod resources;
mod rows;
mod scoring;
mod settings;
mod shaper;
mod source;
mod task;
mod template;
mod trained_on;
mod workers;

pub use config::EnvConfig;
pub use kind::{TaskKind, TaskReading};
pub use kinds::EnvKind;
pub use leaks::{PromptIndex, ROW_KEY, prompt_key};
pub use loaded::LoadedEnv;
pub use preamble::Preamble;
pub use resources::{EnvResources, TaskSettings};
pub use rows::Row;
pub use settings::EnvSettings;
pub use shaper::Shaper;
pub use source::{PUZZLES, TaskSource};
pub use task::{EnvTask, Task, fingerprint};
pub use trained_on::{TrainedOn, TrainedTasks};
pub use workers::Warn;
