//! Users' own prompts, tools, environments and rewards, as an `Env` for the episode loop.
//!
//! A task is a puzzle or a row of any dataset. Users' code runs in worker processes, whose Python
//! side is `arc_train.envs`. This crate knows nothing of weights, training or run folders.

mod config;
mod episode;
pub mod games;
mod leaks;
mod loaded;
mod preamble;
pub mod puzzles;
mod rows;
mod scoring;
mod settings;
mod shaper;
mod task;
mod template;
mod trained_on;
mod workers;

pub use config::EnvConfig;
pub use leaks::{PromptIndex, ROW_KEY, prompt_key};
pub use loaded::LoadedEnv;
pub use preamble::Preamble;
pub use rows::{Row, read_rows};
pub use settings::{CustomHarness, EnvKind, EnvSettings};
pub use shaper::Shaper;
pub use task::{Content, EnvTask, fingerprint};
pub use trained_on::{TrainedOn, TrainedTasks};
pub use workers::Warn;
