//! The crate's integration tests, built as one program so that linking happens only once.

mod crashes;
mod reading_parquet;
mod reading_puzzles;
mod trace_formats;
