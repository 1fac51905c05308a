//! The episode loop that `distill`, `rl` and `eval` share, so that a student is trained on exactly
//! the episodes that it is later evaluated on.
//!
//! A [`Policy`] writes the turns and an [`Env`] replies to them. The [`EpisodePool`] plays many
//! episodes at once, and [`servers`] has the policies that sample over HTTP. This crate knows no kind
//! of task, and nothing of weights or training.

mod admission;
mod budget;
mod built_in_teacher;
mod cancellation;
mod contexts;
mod env;
mod episode_loop;
mod escalation;
mod failures;
mod hint;
mod parallel;
mod persona;
mod policy;
mod pool;
mod python_tool;
mod record;
pub mod retry;
mod scoring;
mod segment;
pub mod servers;
mod tool_errors;
mod trajectory;
mod versions;
mod wording;

pub use admission::{Admission, Capacity, GroupHint, Seat};
pub use budget::Budget;
pub use built_in_teacher::BuiltInTeacher;
pub use cancellation::{CancellationToken, Cancelled, FatalError};
pub use contexts::Segmenting;
pub use env::{Env, EnvBuilder, EnvStart, EpisodeSpec, episode_seed};
pub use episode_loop::EpisodeLoop;
pub use escalation::Escalation;
pub use failures::FailureShare;
pub use hint::{Hint, Solution};
pub use parallel::in_parallel;
pub use persona::Persona;
pub use policy::{Agent, EpisodeStart, Policy, Reply};
pub use pool::{EpisodeList, EpisodePool, EpisodeQueue, FailureWeight, RewardGroup, Ticket, Wave};
pub use python_tool::{NO_OUTPUT, PythonSession, cell_result, code_of, tool_name, unknown_tool};
pub use record::{EpisodeRecord, SegmentRecord};
pub use segment::Segment;
pub use tool_errors::{TOOL_ERROR_KINDS, tool_error_kind};
pub use trajectory::{Ending, Outcome, Trajectory};
pub use versions::Versions;
pub use wording::section;
