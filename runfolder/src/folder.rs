//! The handle on a run's folder. Other modules add its methods for locks, adapters and results.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use arc_data::files::JsonLog;
use arc_settings::Config;

use crate::base_model::BaseModel;
use crate::layout::{
    HELD_OUT, STAGES, checkpoint_name, checkpoint_steps, checkpoints_in, has_begun,
    is_checkpoint_name, read_versioned,
};
use crate::progress::Progress;
use crate::state::STATE;
use crate::tracker::StartTracker;

/// The folder of a config's run. It need not exist yet.
#[derive(Clone, Copy)]
pub struct RunFolder<'a> {
    pub progress: &'a Progress,
    pub(crate) config: &'a Config,
    pub(crate) model: &'a BaseModel,
    pub(crate) start_tracker: StartTracker,
}

impl<'a> RunFolder<'a> {
    pub fn new(
        config: &'a Config,
        model: &'a BaseModel,
        progress: &'a Progress,
        start_tracker: StartTracker,
    ) -> Self {
        Self { progress, config, model, start_tracker }
    }

    pub fn dir(&self) -> &'a Path {
        &self.config.run.dir
    }

    pub fn seed(&self) -> u64 {
        self.config.run.seed
    }

    /// As [`JsonLog::open`], and warns the user of any half-written lines.
    pub fn open_log(&self, path: &Path) -> Result<JsonLog> {
        let log = JsonLog::open(path)?;
        if let Some(warning) = log.warning() {
            self.progress.warn(warning);
        }
        Ok(log)
    }

    /// Whether a stage has a checkpoint.
    pub fn has_begun(&self, stage: &str) -> bool {
        has_begun(self.dir(), stage)
    }

    /// The ids of the tasks that a stage holds out. `None` if the stage has no record of them,
    /// which earlier releases did not write.
    pub fn held_out_ids(&self, stage: &str) -> Result<Option<HashSet<String>>> {
        let path = self.dir().join(stage).join(HELD_OUT);
        if !path.exists() {
            return Ok(None);
        }
        read_versioned(&path).map(Some)
    }

    /// The name of each checkpoint in the order of training, with the time when it was written.
    pub fn checkpoints(&self) -> Vec<(String, Option<SystemTime>)> {
        let mut all = Vec::new();
        for stage in STAGES {
            for checkpoint in checkpoints_in(&self.dir().join(stage)) {
                let state_file = fs::metadata(checkpoint.path.join(STATE));
                let written_at = state_file.and_then(|file| file.modified()).ok();
                all.push((checkpoint_name(stage, checkpoint.step), written_at));
            }
        }
        all
    }

    /// The stage and the step that a checkpoint's name stands for. `base` is step 0 of SFT, and a
    /// stage's name stands for its newest checkpoint. `None` for a path.
    pub fn place_of<'name>(&self, checkpoint: &'name str) -> Option<(&'name str, u64)> {
        if !is_checkpoint_name(checkpoint) {
            return None;
        }
        if checkpoint == "base" {
            return Some(("sft", 0));
        }
        if let Some((stage, step)) = checkpoint.split_once("/step-") {
            return Some((stage, step.parse().ok()?));
        }
        let newest_step = checkpoint_steps(&self.dir().join(checkpoint)).pop()?;
        Some((checkpoint, newest_step))
    }
}
