//! The run folder: its lock and manifest, each stage's checkpoints and metrics, the results of
//! evaluations, and the HTML report of it all. It knows nothing of how a step is computed.

mod adapters;
mod adoption;
mod backend;
mod base_model;
mod checkpoints;
mod configs;
mod diagnosis;
mod difference;
mod divergence;
mod folder;
mod history;
mod identity;
mod inputs;
mod layout;
mod locks;
mod log;
mod manifest;
mod metrics;
mod model_card;
mod opening;
mod progress;
mod ratings;
mod report;
mod results;
mod resuming;
mod reward_range;
mod set_aside;
mod stage;
mod starting_adapter;
mod state;
mod tensorboard;
mod tracker;
mod trend;

pub use adapters::checkpoint_to_submit;
pub use adoption::Adoption;
pub use base_model::{BaseModel, Fetch, ModelFolder};
pub use configs::latest_config;
pub use difference::{Difference, TaskScore};
pub use divergence::Divergence;
pub use folder::RunFolder;
pub use history::{Collapse, CollapseRecord};
pub use identity::Identity;
pub use layout::{
    ADAPTER_RECORD, FORMAT_VERSION, PLAY, RESULT, TEACHER, has_begun, has_finished,
    read_unless_damaged, read_versioned,
};
pub use locks::Lock;
pub use manifest::{legacy_chat_format, trained_chat_format};
pub use metrics::Curves;
pub use progress::{Event, Progress};
pub use ratings::StepReward;
pub use report::{Report, Room, count_tool_calls};
pub use stage::{Stage, StageSpec};
pub use state::TrainerState;
pub use tracker::{StartTracker, Tracker};
