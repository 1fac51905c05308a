//! What RL and its pilot check, load and start. Only this file of `rl` knows that tasks are puzzles.

use std::path::PathBuf;

use anyhow::Result;
use arc_files::Fingerprint;
use arc_model::{ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings};
use arc_puzzles::{Task, fingerprint};
use arc_runfolder::{RunFolder, Stage, StageSpec, resume_trainer};
use arc_settings::{Purpose, RlSettings};
use arc_setup::{Puzzles, Setup, Shaper, Workers};
use arc_trainer::Trainer;
use serde_json::json;

use super::group_sampler::GroupSampler;
use super::learner::Learner;
use super::rollouts::{Rollouts, with_rollouts};
use crate::student::read_adapter_file;

pub(crate) struct RlSetup<'a> {
    pub(super) settings: &'a RlSettings,
    pub(super) workers: Workers<'a>,
    pub(super) run: RunFolder<'a>,
    puzzles: Puzzles<'a>,
    tasks: Vec<Task>,
    shaper: Option<Shaper>,
    /// The adapter that RL continues. Without one it starts a new one, with `lora`.
    start_from: Option<PathBuf>,
    lora: LoraSettings,
}

impl<'a> RlSetup<'a> {
    /// Checks all that needs no weights.
    pub(crate) fn new(setup: &'a Setup) -> Result<Self> {
        let (settings, workers, run) = (&setup.config.rl, setup.workers(), RunFolder::of(setup));
        workers.check_sampling(Purpose::Rl)?;
        let start_from = run.find_adapter(&settings.start_from)?;
        let (tasks, shaper) = (setup.datasets().rl_tasks()?, setup.shaper()?);
        let (puzzles, lora) = (setup.puzzles(), setup.config.lora);
        Ok(Self { settings, workers, run, puzzles, tasks, shaper, start_from, lora })
    }

    pub(super) fn open_stage(&self, resume_from: Option<u64>) -> Result<Stage<'a>> {
        let read = |folder: &PathBuf| read_adapter_file(folder, ADAPTER_WEIGHTS);
        let inputs = json!({
            "data": fingerprint(&self.tasks),
            "seed": self.run.seed(),
            "starting adapter": Fingerprint::of(self.start_from.as_ref().map(read).transpose()?),
        });
        let (harness, schedule) = (self.puzzles.settings().0.record(), self.settings.schedule());
        let checkpoint_every = self.settings.checkpoint_every;
        let spec =
            StageSpec { name: "rl", inputs, harness, schedule, checkpoint_every, resume_from };
        Stage::open(self.run, self.workers, spec, &self.tasks)
    }

    /// Starts the sandbox, the servers and the trainer, for `work` to take steps up to `last_step`.
    pub(super) fn start<T>(
        &self,
        checkpoint: Option<PathBuf>,
        last_step: u64,
        work: impl FnOnce(&mut Trainer, &Learner, &mut Rollouts) -> Result<T>,
    ) -> Result<T> {
        let Self { settings, workers, run, .. } = *self;
        if checkpoint.is_none() {
            run.check_finished(&settings.start_from)?;
        }
        let sandbox = self.puzzles.start_sandbox(&[])?;
        let lora = self.start_from.as_deref().map_or(Ok(self.lora), LoraSettings::of_adapter)?;
        let starting = workers.start_inference(Purpose::Rl, lora)?;
        let decoder = workers.load_decoder()?;
        let first = || self.first_adapter(&decoder);
        let mut trainer = resume_trainer(workers, &decoder, checkpoint, first)?;
        let reference = (settings.kl > 0.0).then(first).transpose()?;
        let learner = Learner { workers: workers.group(&decoder), settings, reference };

        let runner = self.puzzles.runner(&sandbox);
        let tasks: Vec<_> = self.tasks.iter().map(|task| runner.task(task)).collect();
        let (episodes, seed, shaper) = (runner.episodes(), run.seed(), self.shaper.as_ref());
        let sampler = GroupSampler { settings, episodes, tasks: &tasks, seed, shaper };
        let mut inference = starting.finish(Some(&decoder), run.dir().join("rl/serving"))?;
        with_rollouts(sampler, (workers, &decoder), &mut *inference, last_step, |rollouts| {
            work(&mut trainer, &learner, rollouts)
        })
    }

    fn first_adapter(&self, decoder: &Decoder) -> Result<Adapter> {
        match &self.start_from {
            Some(folder) => self.run.load_adapter(folder, decoder),
            None => {
                self.workers.check_can_stop(decoder)?;
                Ok(Adapter::new(decoder, self.lora, self.run.seed()))
            }
        }
    }
}
