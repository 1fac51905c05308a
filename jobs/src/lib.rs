//! The jobs that a config describes (`distill`, `plan`, `sft`, `rl`, `eval`, `solve` and `export`),
//! the run folder that they share, and its report. It knows nothing of arguments, terminals or the
//! model hub.

mod checkpoints;
mod config;
mod distill;
mod eval;
mod export;
mod faculty;
mod fleet;
mod hardware;
mod host;
mod hours;
mod job;
mod leaks;
mod memory;
mod metrics;
mod order;
mod plan;
mod progress;
mod report;
mod rl;
mod run;
mod samples;
mod sampling;
mod sft;
mod signals;
mod solve;
mod stage;
mod synthesize;
mod tensorboard;

pub use config::{
    Config, DataSource, DeviceSettings, DistillSettings, EpisodeSettings, EvalSettings, LeftToPlan,
    ModelSettings, Overlaps, RlSettings, RunSettings, SamplerSettings, SftSettings,
    ShapingSettings, TaskSource, TrackingSettings, Unfinished,
};
pub use distill::DistillPilot;
pub use eval::{Difference, Evaluation, Scores, SetScores};
pub use hardware::Machine;
pub use host::{Device, Host, ModelFolder, Plugins, Shaper, Tracker};
pub use hours::{StageHours, TimePlan};
pub use job::Job;
pub use memory::Peak;
pub use plan::{Plan, SftPlan, TaskPlan};
pub use progress::{Event, Progress};
pub use report::Report;
pub use rl::Pilot;
pub use run::latest_config;
pub use solve::{Happening, Solving};
