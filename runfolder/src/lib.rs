//! The run folder: its lock and manifest, each stage's checkpoints and metrics, the results of
//! evaluations, and the HTML report of it all. It knows nothing of how a step is computed.

mod adapters;
mod checkpoints;
mod collapse;
mod configs;
mod diagnosis;
mod difference;
mod folder;
mod inputs;
mod layout;
mod log;
mod manifest;
mod metrics;
mod model_card;
mod ratings;
mod report;
mod results;
mod set_aside;
mod stage;
mod tensorboard;
mod trend;

pub use adapters::Training;
pub use checkpoints::TrainerState;
pub use collapse::Collapse;
pub use difference::{Difference, TaskScore};
pub use folder::{Lock, RunFolder, TrainedOn, latest_config};
pub use layout::{
    ADAPTER_RECORD, FORMAT_VERSION, PLAY, RESULT, TEACHER, read_unless_damaged, read_versioned,
};
pub use manifest::{legacy_chat_format, trained_chat_format};
pub use metrics::Curves;
pub use report::{Report, calls_in, segments_in};
pub use stage::{Stage, StageSpec, StepLog, resume_trainer};
