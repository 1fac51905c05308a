//! The crate's integration tests, as one program so that they are linked once.

mod families;
mod qwen3_properties;
