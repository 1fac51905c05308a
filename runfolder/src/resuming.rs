//! Whether a stage can go on from a checkpoint, and what an upgrade has changed for it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, data_files};
use arc_trainer::Loss;
use serde_json::{Map, Value, json};

use crate::checkpoints::Checkpoints;
use crate::configs::recorded;
use crate::identity::Identity;
use crate::inputs;
use crate::layout::UPGRADES;
use crate::metrics::read_lines;
use crate::stage::StageSpec;
use crate::state::{STATE, State};

/// The keys of a stage that choose among the records of its files.
const OF_DATA: [&str; 10] = [
    "data",
    "tasks",
    "validation",
    "max_tokens",
    "too_long",
    "dedupe",
    "keep_failed",
    "max_per_task",
    "messages_field",
    "rename_tools",
];

impl Checkpoints<'_> {
    pub(crate) fn check_resumable(
        self,
        StageSpec { name, schedule, harness, preambles, .. }: &StageSpec,
        stored: &State,
        present: &Map<String, Value>,
    ) -> Result<()> {
        let step = stored.position.step;
        let folder = self.folder();
        let reread =
            inputs::as_read_now(&stored.inputs, present).filter(|_| self.has_same_files(step));
        let mut change = inputs::change(reread.as_ref().unwrap_or(&stored.inputs), present);
        // SFT's harness is that of its traces, and so part of its data.
        if *name == "rl" && change.is_none() {
            let trained = Identity::read(&self.path(step).join("adapter"))?;
            let of_preambles = trained.preamble_differences(preambles).pop();
            let difference = trained.harness_difference(harness).or(of_preambles);
            change = difference.map(|difference| format!("its harness has changed: {difference}"));
        }
        if let Some(change) = change {
            let hint = format!("undo that, change `run.dir`, or delete {}", folder.display());
            return Err(bad_input(format!("cannot resume {}: {change}", folder.display()), hint));
        }
        if schedule.steps < step {
            let message = format!(
                "{name} has taken {step} steps, and the config asks for {}",
                schedule.steps
            );
            let hint = format!("set `{name}.steps` to {step} or more, or change `run.dir`");
            return Err(bad_input(message, hint));
        }

        if reread.is_some() {
            self.record_upgrade(step, "its files are read as this release reads them")?;
        }
        let has_gspo = *name == "rl" && self.run.config.rl.loss == Loss::Gspo;
        if has_gspo && stored.inputs.get(inputs::LOSS) != present.get(inputs::LOSS) {
            self.record_upgrade(step, "GSPO gives masked tokens no gradient")?;
        }
        Ok(())
    }

    /// Whether the config chooses the same data as at that step, from files that are no newer.
    fn has_same_files(self, step: u64) -> bool {
        let config = self.run.config;
        let earlier = recorded(self.run.dir(), self.stage, step).pop().map(|(_, file)| json!(file));
        let (Some(earlier), Ok(present)) = (earlier, config.to_file()) else { return false };
        let present = json!(present);
        let is_same = |key: &&str| earlier[self.stage][key] == present[self.stage][key];
        let has_same_budget = earlier["episode"] == present["episode"];

        let mut sources: Vec<PathBuf> = match self.stage {
            "sft" => config.sft_data().into_iter().map(|data| data.source).collect(),
            stage => {
                config.tasks_of(stage).iter().map(|entry| entry.source.clone().into()).collect()
            }
        };
        sources.push(self.run.model.folder.path.join("config.json"));
        let written = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let saved = written(&self.path(step).join(STATE));
        let mut files =
            sources.iter().flat_map(|source| data_files(source, &["txt", "traj"])).flatten();
        OF_DATA.iter().all(is_same) && has_same_budget && files.all(|file| written(&file) <= saved)
    }

    fn record_upgrade(self, step: u64, change: &str) -> Result<()> {
        let Self { run, stage } = self;
        let first = step + 1;
        run.progress.warn(format!(
            "{stage} was begun by an earlier release; from step {first} on, {change}"
        ));
        let path = self.folder().join(UPGRADES);
        let line = json!({"from_step": first, "change": change});
        if !read_lines(&path)?.contains(&line) {
            run.open_log(&path)?.append(&line)?;
        }
        Ok(())
    }
}
