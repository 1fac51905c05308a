//! The config: one TOML file that describes a whole run.
//!
//! This crate reads the file, applies the `--set` overrides, and validates the result. It opens no
//! model and no run folder. Relative paths in a config start at the working directory.
//!
//! The doc comments on the fields of the config's structs are the text of `docs/config.md`.

mod budget;
mod config;
mod conflicts;
mod data;
mod envs;
mod guidance;
mod ignored;
mod load;
mod local_teacher;
mod ranges;
mod sections;
mod source;
mod stages;
mod submit;
mod validate;

pub use config::{Config, LeftToPlan};
pub use data::DataSource;
pub use guidance::{HintSettings, OnPolicySettings};
pub use ignored::Purpose;
pub use load::{LIKE_TEACHER, defaults_with, load};
pub use sections::*;
pub use source::ConfigSource;
pub use stages::*;
pub use submit::{Strategy, SubmitSettings, TttSettings};
