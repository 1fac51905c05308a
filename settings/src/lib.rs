//! One TOML file describes a whole run. This crate reads it, applies `--set`, and checks it. It
//! opens no model and no run folder. Relative paths start at the working directory.

mod config;
mod data;
mod envs;
mod ignored;
mod load;
mod source;
mod stages;
mod submit;

mod validate;

pub use config::*;
pub use data::DataSource;

pub use ignored::Purpose;
pub use load::{LIKE_TEACHER, defaults_with, load};
pub use source::ConfigSource;
pub use stages::*;
pub use submit::{Strategy, SubmitSettings, TttSettings};
