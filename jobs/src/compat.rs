//! Items of earlier releases.
#![expect(deprecated, reason = "each names its successor")]

#[deprecated(note = "moved to that crate")]
pub use {
    arc_runfolder::{Difference, Report, latest_config},
    arc_settings::{
        Config, DataSource, DeviceSettings, DistillSettings, EpisodeSettings, EvalSettings,
        LeftToPlan, ModelSettings, Overlaps, RlSettings, RunSettings, SamplerSettings, SftSettings,
        ShapingSettings, TaskSource, TrackingSettings, Unfinished,
    },
    arc_setup::{
        Device, Event, Host, Machine, ModelFolder, Peak, Plan, Plugins, Progress, SftPlan, Shaper,
        StageHours, TaskPlan, TimePlan, Tracker,
    },
};

use crate::job::Job;
use crate::solve::Listener;

#[deprecated(note = "use `Job::solve_task`")]
pub struct Solving<'a> {
    pub task: &'a arc_puzzles::Problem,
    pub hidden: Vec<std::path::PathBuf>,
    pub checkpoint: Option<&'a str>,
}

impl Job {
    #[deprecated(note = "use `solve_task`")]
    pub fn solve(
        &self,
        solving: Solving,
        listener: Listener,
    ) -> anyhow::Result<arc_rollout::Episode> {
        let Solving { task, hidden, checkpoint } = solving;
        let task = arc_envs::EnvTask::new(None, arc_envs::Content::Puzzle(task.clone()));
        self.solve_task(&task, hidden, checkpoint, listener)?.try_into()
    }
}
