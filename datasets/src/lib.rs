//! Making training data: generated puzzles, a teacher that needs no server, distillation, and
//! the curation of traces. It knows nothing of weights.

mod audit;
mod complaints;
mod curate;
mod distill;
mod families;
mod generate;
mod hypotheses;
mod search;

pub use audit::{Audit, Spread};
pub use complaints::Complaints;
pub use curate::{Curated, Curator, Filters, Screen, TooLong, Verifier};
pub use distill::{Distillation, Yield};
pub use families::Family;
pub use generate::{MAX_INPUT_SIDE, MIN_INPUT_SIDE, generate};
pub use search::SearchTeacher;
