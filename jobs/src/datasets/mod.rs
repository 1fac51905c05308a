//! Reads the tasks and traces that a config names, and keeps the evaluation tasks out of training.
//!
//! Two puzzles *overlap* if they share enough pairs of grids, even rotated or recoloured. Two other
//! tasks overlap if their fields or their prompts are equal. `eval.overlaps` says what becomes of a
//! training task that overlaps an evaluation task.

pub(crate) mod balanced_steps;
mod batches;
mod held_out;
mod leaks;
mod samples;
pub(crate) mod sft_data;
mod solutions;
mod tasks;
mod trained_on;

pub(crate) use self::samples::to_sample;
pub(crate) use self::sft_data::SftData;
pub(crate) use self::solutions::Solutions;
pub(crate) use self::tasks::{Datasets, Listed};
