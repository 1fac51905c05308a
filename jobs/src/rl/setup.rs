//! What RL and its pilot check, load and start.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use arc_envs::{EnvTask, TrainedOn, TrainedTasks, fingerprint};
use arc_runfolder::{RunFolder, Stage, StageSpec};
use arc_settings::{Purpose, RlSettings};
use arc_trainer::Trainer;
use serde_json::json;

use super::group_sampler::GroupSampler;
use super::learner::Learner;
use super::mixture::Mixture;
use super::rollouts::{Rollouts, with_rollouts};
use crate::first_adapter::FirstAdapter;
use crate::setup::{Environments, Setup, Shaper, Workers};

/// Servers are probed with the shortest prompt of so many.
const PROBE_CHOICES: usize = 16;

pub(super) type Next<T> = ControlFlow<T, Option<PathBuf>>;

pub(crate) struct RlSetup<'a> {
    pub(super) settings: &'a RlSettings,
    pub(super) workers: Workers<'a>,
    pub(super) run: RunFolder<'a>,
    environments: Environments<'a>,
    tasks: Vec<EnvTask>,
    held_out: Vec<EnvTask>,
    /// The stage was begun by a release that held out tasks whether SFT had seen them or not.
    holds_out_seen: bool,
    trained: TrainedTasks,
    mixture: Option<Mixture>,
    shaper: Option<Shaper>,
    start: FirstAdapter<'a>,
}

impl<'a> RlSetup<'a> {
    /// Checks all that can be without loading the model. With `restarts`, it is for step 0.
    pub(crate) fn new(setup: &'a Setup, restarts: bool) -> Result<Self> {
        let (settings, workers, run) = (&setup.config.rl, setup.workers(), setup.run_folder());
        workers.check_sampling(Purpose::Rl)?;
        let start = FirstAdapter::of_stage("rl", restarts, workers, run)?;
        let goes_on = run.has_begun("rl") && !restarts;
        let listed = setup.datasets().training_tasks("rl")?;
        let environments =
            Environments::load(setup.puzzles(), listed.iter().map(|(_, task)| task))?;
        let mut playable = environments.playable(listed)?;
        let holds_out_seen = goes_on && run.held_out_ids("rl")?.is_none();
        let seen = if holds_out_seen { &TrainedOn::default() } else { &start.identity.trained_on };
        let held_out = setup.datasets().hold_out(&mut playable, seen)?;
        let (entries, tasks): (_, Vec<_>) = playable.into_iter().unzip();
        let mixture = Mixture::of(&settings.tasks, entries)?;
        let shaper = setup.shaper()?;
        let trained = setup.datasets().trained_tasks(&tasks)?;
        if !goes_on {
            start.check()?;
        }
        start.compare_prompts(environments.preambles());
        Ok(Self {
            settings,
            workers,
            run,
            environments,
            tasks,
            held_out,
            holds_out_seen,
            trained,
            mixture,
            shaper,
            start,
        })
    }

    pub(super) fn open_stage(&self, resume_from: Option<u64>) -> Result<Stage<'a>> {
        let inputs = json!({
            "data": fingerprint(&self.tasks),
            "seed": self.run.seed(),
            "starting adapter": self.start.fingerprint()?,
        });
        let held_out = self.held_out.iter().map(|task| task.id().clone());
        let spec = StageSpec {
            name: "rl",
            inputs,
            harness: self.workers.config().harness_record(),
            preambles: self.environments.preambles().into(),
            held_out: (!self.holds_out_seen).then(|| held_out.collect()),
            start: self.start.folder.clone(),
            schedule: self.settings.schedule(),
            checkpoint_every: self.settings.checkpoint_every,
            resume_from,
        };
        Stage::open(self.run, self.workers.peak_memory, spec, &self.trained)
    }

    /// Starts the sandbox, the servers and the trainer, for `work` to take steps up to `last_step`.
    /// If it continues with a checkpoint, or with none, it is called again from there.
    pub(super) fn start<T>(
        &self,
        checkpoint: Option<PathBuf>,
        last_step: u64,
        mut work: impl FnMut(&mut Trainer, &Learner, &mut Rollouts) -> Result<Next<T>>,
    ) -> Result<T> {
        let Self { settings, workers, run, .. } = *self;
        if checkpoint.is_none() {
            run.check_finished(&settings.start_from)?;
        }
        let tasks = self.environments.builders(&self.tasks)?;
        let held_out = self.environments.builders(&self.held_out)?;
        let starting = workers.start_inference(Purpose::Rl, self.start.lora)?;
        let decoder = workers.load_decoder(!workers.config().samples_on_servers(Purpose::Rl))?;
        let first = || self.start.load(&decoder);
        let mut trainer = workers.resume_trainer(&decoder, checkpoint, first)?;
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
            held_out: &held_out,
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
        loop {
            let work = |rollouts: &mut Rollouts| work(&mut trainer, &learner, rollouts);
            match with_rollouts(sampler, (workers, &decoder), &mut *inference, last_step, work)? {
                ControlFlow::Continue(from) => {
                    trainer = workers.resume_trainer(&decoder, from, first)?;
                }
                ControlFlow::Break(result) => return Ok(result),
            }
        }
    }
}
