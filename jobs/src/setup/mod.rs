//! Turns a config into the parts that jobs work with: the model, the data, the ranks, servers and
//! teachers. It also plans their memory and time. It knows nothing of a job's steps, of the run
//! folder's files, or of Python.

mod batches;
mod built_in;
mod cards;
mod datasets;
mod environments;
mod hardware;
mod held_out;
mod host;
mod hours;
mod inference;
mod largest_pass;
mod leaks;
mod memory;
mod parts;
mod placement;
mod plan;
mod playing;
mod puzzles;
mod remote;
mod samples;
mod servers;
mod slots;
mod student;
mod teachers;
mod trained_on;
mod workers;

pub use batches::Batches;
pub use cards::Card;
pub use datasets::{Datasets, Listed};
pub use environments::Environments;
pub use hardware::Throughput;
pub use host::{Device, Host, Machine, Plugins, Shaper};
pub use hours::{StageHours, TaskPlan, TimePlan};
pub use inference::{Inference, Wait, Work};
pub use memory::Peak;
pub use parts::Setup;
pub use plan::{Plan, SftPlan};
pub use playing::Take;
pub use puzzles::Puzzles;
pub use samples::{SftData, to_sample};
pub use servers::Servers;
pub use student::Starting;
pub use teachers::{TeacherClients, Teachers, usage_note};
pub use workers::Workers;
