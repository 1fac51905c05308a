//! The jobs that a config describes (`distill`, `plan`, `sft`, `rl`, `eval` and `export`) and the run
//! folder that they share. It knows nothing of arguments, terminals or the model hub.

mod checkpoints;
mod config;
mod distill;
mod eval;
mod export;
mod faculty;
mod fleet;
mod job;
mod leaks;
mod memory;
mod order;
mod plan;
mod progress;
mod rl;
mod run;
mod samples;
mod sampling;
mod sft;
mod signals;
mod stage;
mod synthesize;

pub use config::{
    Config, DataSource, DeviceSettings, DistillSettings, EpisodeSettings, EvalSettings,
    ModelSettings, Overlaps, RlSettings, RunSettings, SamplerSettings, SftSettings, TaskSource,
    Unfinished,
};
pub use distill::DistillPilot;
pub use eval::{Difference, Evaluation, Scores, SetScores};
pub use job::{Device, Host, Job, ModelFolder};
pub use memory::Peak;
pub use plan::{Plan, SftPlan, TaskPlan};
pub use progress::{Event, Progress};
pub use rl::Pilot;
pub use run::latest_config;
