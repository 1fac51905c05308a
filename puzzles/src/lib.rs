//! ARC grids and tasks, and the readers of the layouts they are published in.
//!
//! A [`Puzzle`] is what a solver may see. A [`Task`] adds the id and the answers. This crate
//! knows nothing of prompts, models or Python.

mod catalog;
mod grid;
mod read;
mod task;

pub use catalog::Catalog;
pub use grid::{Grid, MAX_SIDE};
pub use task::{Pair, Puzzle, Task, fingerprint, write_tasks};
