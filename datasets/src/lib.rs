//! Making training data: puzzles and scenes, a teacher that needs no server, distillation, and
//! the curation of traces. It knows nothing of weights.

mod audit;
mod chains;
mod compat;
mod complaints;
mod curate;
mod distill;
mod families;
mod generate;
mod hypotheses;
mod programs;
mod scenes;
mod search;
mod synthesis;

pub use audit::{Audit, Spread};
pub use compat::*;
pub use complaints::Complaints;
pub use curate::{Curated, Curator, Filters, Screen, TooLong, Verifier, earlier_tokens};
pub use distill::{Collection, TraceCollector, Yield};
pub use families::Family;
pub use generate::{Generation, MAX_INPUT_SIDE, MIN_INPUT_SIDE, MOST_PUZZLES};
pub use programs::{Drawn, Novelty, Program};
pub use scenes::{MIN_SCENE_SIDE, describe};
pub use search::SearchTeacher;
pub use synthesis::{Author, CONCEPTS, Synthesis, Verdicts};
