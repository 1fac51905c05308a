//! What RL and its pilot check, load and start.

use std::path::PathBuf;

use anyhow::Result;
use arc_envs::{EnvTask, fingerprint};
use arc_files::Fingerprint;
use arc_model::{ADAPTER_WEIGHTS, Adapter, Decoder, LoraSettings};
use arc_runfolder::{RunFolder, Stage, StageSpec, Training, resume_trainer};
use arc_settings::{Purpose, RlSettings};
use arc_setup::{Environments, Setup, Shaper, TrainedTasks, Workers};
use arc_trainer::Trainer;
use serde_json::json;

use super::group_sampler::GroupSampler;
use super::learner::Learner;
use super::mixture::Mixture;
use super::rollouts::{Rollouts, with_rollouts};
use crate::student::read_adapter_file;

/// Servers are probed with the shortest prompt of so many.
const PROBE_CHOICES: usize = 16;

pub(crate) struct RlSetup<'a> {
    pub(super) settings: &'a RlSettings,
    pub(super) workers: Workers<'a>,
    pub(super) run: RunFolder<'a>,
    environments: Environments<'a>,
    tasks: Vec<EnvTask>,
    mixture: Option<Mixture>,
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
        let listed = setup.datasets().training_tasks("rl")?;
        let environments =
            Environments::load(setup.puzzles(), listed.iter().map(|(_, task)| task))?;
        let (entries, tasks) = environments.playable(listed)?.into_iter().unzip();
        let (mixture, shaper) = (Mixture::of(&settings.tasks, entries)?, setup.shaper()?);
        start_from
            .iter()
            .try_for_each(|folder| run.check_preambles(folder, environments.preambles()))?;
        let lora = setup.config.lora;
        Ok(Self { settings, workers, run, environments, tasks, mixture, shaper, start_from, lora })
    }

    pub(super) fn open_stage(&self, resume_from: Option<u64>) -> Result<Stage<'a>> {
        let read = |folder: &PathBuf| read_adapter_file(folder, ADAPTER_WEIGHTS);
        let inputs = json!({
            "data": fingerprint(&self.tasks),
            "seed": self.run.seed(),
            "starting adapter": Fingerprint::of(self.start_from.as_ref().map(read).transpose()?),
        });
        let (harness, preambles) =
            (self.workers.config().harness_record(), self.environments.preambles().into());
        let training = Training { harness, preambles };
        let (schedule, checkpoint_every) =
            (self.settings.schedule(), self.settings.checkpoint_every);
        let spec =
            StageSpec { name: "rl", inputs, training, schedule, checkpoint_every, resume_from };
        Stage::open(self.run, self.workers, spec, &TrainedTasks::of(&self.tasks))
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
        let tasks = self.environments.builders(&self.tasks)?;
        let lora = self.start_from.as_deref().map_or(Ok(self.lora), LoraSettings::of_adapter)?;
        let starting = workers.start_inference(Purpose::Rl, lora)?;
        let decoder = workers.load_decoder(!workers.config().samples_on_servers(Purpose::Rl))?;
        let first = || self.first_adapter(&decoder);
        let mut trainer = resume_trainer(workers, &decoder, checkpoint, first)?;
        let reference = (settings.kl > 0.0).then(first).transpose()?;
        let has_segments = workers.config().has_segments();
        let learner =
            Learner { workers: workers.group(&decoder), settings, reference, has_segments };

        let prompts =
            self.tasks.iter().take(PROBE_CHOICES).map(|task| self.environments.prompt(task));
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        let sampler = GroupSampler {
            settings,
            episodes: self.environments.episodes(),
            tasks: &tasks,
            mixture: self.mixture.as_ref(),
            progress: run.progress,
            seed: run.seed(),
            shaper: self.shaper.as_ref(),
            probe_prompt: prompts
                .iter()
                .min_by_key(|prompt| prompt.len())
                .expect("there is a task"),
        };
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
