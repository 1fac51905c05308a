//! ARC grids and tasks: reading them in their published layouts, augmenting them, drawing them, and
//! finding overlaps between sets of tasks.
//!
//! A [`Puzzle`] is what a solver may see. A [`PuzzleTask`] adds the id and the answers. A
//! [`Problem`] is a task whose answers may be unknown. This module knows nothing of prompts, models
//! or Python.

mod augment;
mod catalog;
mod grid;
mod in_text;
mod overlap;
mod overlap_keys;
mod picture;
mod read;
mod task;
mod task_json;

pub use augment::{Augmentation, Variation, original_id};
pub use catalog::{Catalog, Challenges};
pub use grid::{Grid, MAX_SIDE};
pub use in_text::TextIndex;
pub use overlap::{Overlap, TaskIndex};
pub use picture::{COLOUR_NAMES, PALETTE, indexed_png, picture};
pub use read::Unreadable;
pub use task::{Pair, Problem, Puzzle, PuzzleTask, fingerprint, write_tasks};
