//! What RL trains on: its tasks, their environments, and the adapter that it starts from.

use std::sync::Arc;

use anyhow::{Context, Result};
use arc_envs::{EnvTask, TrainedOn, TrainedTasks, fingerprint};
use arc_masking::Tokens;
use arc_rollout::EnvBuilder;
use arc_runfolder::{Stage, StageSpec};
use arc_settings::Purpose;
use serde_json::json;

use super::distillation::CheckedTeacher;
use super::group_sampler::GroupSampler;
use super::mixture::Mixture;
use crate::datasets::{Datasets, Solutions};
use crate::environments::Environments;
use crate::first_adapter::FirstAdapter;
use crate::inference::check_sampling;
use crate::job::Job;
use arc_envs::Shaper;

/// Servers are probed with the shortest prompt among this many tasks.
const PROBE_CHOICES: usize = 16;

pub(super) struct RlInputs<'a> {
    job: &'a Job,
    pub(super) start: FirstAdapter<'a>,
    environments: Environments<'a>,
    tasks: Vec<EnvTask>,
    held_out: Vec<EnvTask>,
    /// The stage was begun by a release that held out tasks whether SFT had seen them or not.
    holds_out_seen: bool,
    /// What the adapter will remember of `tasks`, to refuse an evaluation on them.
    trained: TrainedTasks,
    mixture: Option<Mixture>,
    shaper: Option<Shaper>,
    /// What the hints of `tasks` are cut from.
    pub(super) solutions: Solutions,
    pub(super) teacher: Option<CheckedTeacher>,
}

/// The tasks of [`RlInputs`], with their sandbox started.
pub(super) struct StartedTasks<'a> {
    training: Vec<Arc<dyn EnvBuilder + 'a>>,
    held_out: Vec<Arc<dyn EnvBuilder + 'a>>,
    probe_prompt: Tokens,
}

impl<'a> RlInputs<'a> {
    /// Checks all that can be checked without loading the model. If the stage `restarts`, these are
    /// the inputs of its first step, whatever steps it has taken before.
    pub(super) fn load(job: &'a Job, restarts: bool) -> Result<Self> {
        let settings = &job.config.rl;
        let run = job.run_folder();
        let datasets = Datasets::of(job);
        check_sampling(job, Purpose::Rl)?;
        let start = FirstAdapter::of_stage(job, "rl", restarts)?;
        let resumes = run.has_begun("rl") && !restarts;

        let listed = datasets.training_tasks("rl")?;
        let environments = Environments::load(job, listed.iter().map(|(_, task)| task))?;
        let mut playable = environments.playable(listed)?;
        let holds_out_seen = resumes && run.held_out_ids("rl")?.is_none();
        let seen = if holds_out_seen { &TrainedOn::default() } else { &start.identity.trained_on };
        let held_out = datasets.hold_out(&mut playable, seen)?;

        let (entry_of_task, tasks): (_, Vec<_>) = playable.into_iter().unzip();
        let mixture = Mixture::new(&settings.tasks, entry_of_task)?;
        let shaper = load_shaper(job)?;
        let trained = datasets.trained_tasks(&tasks)?;
        let solutions = datasets.solutions(&tasks)?;
        let teacher = CheckedTeacher::of(job)?;

        if !resumes {
            start.check()?;
        }
        start.compare_prompts(environments.preambles());
        Ok(Self {
            job,
            start,
            environments,
            tasks,
            held_out,
            holds_out_seen,
            trained,
            mixture,
            shaper,
            solutions,
            teacher,
        })
    }

    /// Opens the stage at the checkpoint of step `resume_from`, or by default at its newest.
    pub(super) fn open_stage(&self, resume_from: Option<u64>) -> Result<Stage<'a>> {
        let config = &self.job.config;
        let inputs = json!({
            "data": fingerprint(&self.tasks),
            "seed": config.run.seed,
            "starting adapter": self.start.fingerprint()?,
        });
        let held_out_ids = self.held_out.iter().map(|task| task.id().to_owned());
        let spec = StageSpec {
            name: "rl",
            inputs,
            harness: config.harness_record(),
            preambles: self.environments.preambles().into(),
            held_out: (!self.holds_out_seen).then(|| held_out_ids.collect()),
            start: self.start.folder.clone(),
            schedule: config.rl.schedule(),
            checkpoint_every: config.rl.checkpoint_every,
            eval_every: config.rl.eval_every,
            resume_from,
        };
        Stage::open(self.job.run_folder(), self.job.host.peak_memory, spec, &self.trained)
    }

    pub(super) fn start_tasks(&self) -> Result<StartedTasks<'_>> {
        let choices = self.tasks.iter().take(PROBE_CHOICES);
        let prompts =
            choices.map(|task| self.environments.prompt(task)).collect::<Result<Vec<_>>>()?;
        Ok(StartedTasks {
            training: self.environments.builders(&self.tasks)?,
            held_out: self.environments.builders(&self.held_out)?,
            probe_prompt: prompts.into_iter().min_by_key(Tokens::len).context("RL has no task")?,
        })
    }

    pub(super) fn group_sampler<'s>(&'s self, tasks: &'s StartedTasks) -> GroupSampler<'s> {
        GroupSampler {
            settings: &self.job.config.rl,
            episodes: self.environments.episodes(),
            tasks: &tasks.training,
            held_out: &tasks.held_out,
            mixture: self.mixture.as_ref(),
            solutions: &self.solutions,
            progress: &self.job.host.progress,
            seed: self.job.config.run.seed,
            shaper: self.shaper.as_ref(),
            probe_prompt: &tasks.probe_prompt,
        }
    }
}

/// Loads the function of `rl.shaping`, if the config has one.
pub(crate) fn load_shaper(job: &Job) -> Result<Option<Shaper>> {
    let Some(name) = &job.config.rl.shaping.function else { return Ok(None) };
    Shaper::load(name, &job.host.python, &job.cancellation).map(Some)
}
