//! ARC grids and tasks, the readers of the layouts they are published in, and their overlaps.
//!
//! A [`Puzzle`] is what a solver may see. A [`Task`] adds the id and the answers. This crate
//! knows nothing of prompts, models or Python.

mod augment;
mod catalog;
mod grid;
mod in_text;
mod overlap;
mod picture;
mod read;
mod task;

pub use augment::{Augmentation, Variation, original_id};
pub use catalog::{Catalog, Challenges};
pub use grid::{Grid, MAX_SIDE};
pub use in_text::TextIndex;
pub use overlap::{Overlap, TaskIndex};
pub use picture::{COLOUR_NAMES, PALETTE, indexed_png, picture};
pub use read::Unreadable;
pub use task::{Pair, Problem, Puzzle, Task, fingerprint, write_tasks};
