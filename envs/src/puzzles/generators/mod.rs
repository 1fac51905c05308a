//! Makes new puzzles: from built-in families, from generator programs, and from a model's ideas.

mod fairness;
mod families;
mod generate;
mod programs;
mod scenes;
mod synthesis;

pub use families::Family;
pub use generate::{Generation, MAX_INPUT_SIDE, MIN_INPUT_SIDE, MOST_PUZZLES};
pub use programs::{Drawn, Novelty, Program};
pub use scenes::{MIN_SCENE_SIDE, describe};
pub use synthesis::{Author, CONCEPTS, Synthesis, Verdicts};
