//! Turns a config into the parts that jobs work with: the model, the data, the ranks, servers and
//! teachers. It also plans their memory and time. It knows nothing of a job's steps, of the run
//! folder's files, or of Python.

mod batches;
mod datasets;
mod hardware;
mod host;
mod hours;
mod leaks;
mod memory;
mod model;
mod plan;
mod progress;
mod puzzles;
mod samples;
mod sampling;
mod servers;
mod setup;
mod teachers;
mod workers;

pub use batches::Batches;
pub use datasets::Datasets;
pub use hardware::Throughput;
pub use host::{Device, Host, Machine, ModelFolder, Plugins, Shaper, Tracker};
pub use hours::{StageHours, TaskPlan, TimePlan};
pub use memory::Peak;
pub use model::BaseModel;
pub use plan::{Plan, SftPlan};
pub use progress::{Event, Progress};
pub use puzzles::Puzzles;
pub use samples::{SftData, to_sample};
pub use sampling::{LocalSampler, Take};
pub use servers::Servers;
pub use setup::Setup;
pub use teachers::{TeacherClients, Teachers, usage_note};
pub use workers::Workers;
