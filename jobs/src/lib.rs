//! The jobs that a config describes (`distill`, `plan`, `sft`, `rl` and `eval`) and the run
//! folder that they share. It knows nothing of arguments, terminals or the model hub.

mod checkpoints;
mod config;
mod distill;
mod eval;
mod groups;
mod job;
mod leaks;
mod order;
mod plan;
mod progress;
mod rl;
mod run;
mod samples;
mod sampling;
mod sft;
mod stage;

pub use config::{
    Config, DistillSettings, EpisodeSettings, EvalSettings, ModelSettings, Overlaps, RlSettings,
    RunSettings, SamplerSettings, SftSettings, TaskSource, TeacherApi, TeacherSettings,
};
pub use eval::{Difference, Evaluation, Scores, SetScores};
pub use job::{Host, Job, ModelFolder};
pub use plan::{Plan, SftPlan, TaskPlan};
pub use progress::{Event, Progress};
pub use run::latest_config;
