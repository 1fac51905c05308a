//! The data that every other crate reads and writes: files as users save them, ARC puzzles, and
//! traces of conversations. This crate knows nothing of tokens, models or Python.

pub mod files;
pub mod puzzles;
pub mod traces;
