//! The crate's integration tests, as one program so that they are linked once.

mod crashes;
mod reading_puzzles;
mod trace_formats;
