//! The environments that a job's tasks are played in, with the user's code loaded and checked.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_data::puzzles::Catalog;
use arc_envs::games::Watcher;
use arc_envs::puzzles::PuzzleRunner;
use arc_envs::{EnvTask, LoadedEnv, Preamble};
use arc_masking::Tokens;
use arc_rollout::{EnvBuilder, EpisodeLoop, Segment};
use arc_sandbox::{Contents, Isolation, Sandbox};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::datasets::Listed;
use crate::job::Job;

pub(crate) struct Environments<'a> {
    job: &'a Job,
    loaded: Vec<LoadedEnv>,
    /// The system prompt and the tools of each environment, as its first task has them.
    preambles: Vec<Preamble>,
    /// Started for the first task that needs it.
    sandbox: OnceLock<Sandbox>,
    /// Files that the sandbox must not see, beside the config's own data.
    pub(crate) hidden: Vec<PathBuf>,
    /// Is shown each step of a game.
    pub(crate) watcher: Option<Watcher<'a>>,
}

impl<'a> Environments<'a> {
    /// Loads the environments that `tasks` name. Fails for a task that its environment cannot take.
    pub(crate) fn load<'t>(
        job: &'a Job,
        tasks: impl IntoIterator<Item = &'t EnvTask>,
    ) -> Result<Self> {
        let mut environments = Self {
            job,
            loaded: Vec::new(),
            preambles: Vec::new(),
            sandbox: OnceLock::new(),
            hidden: Vec::new(),
            watcher: None,
        };
        for task in tasks {
            match environments.env_of(task) {
                // All puzzles have the same fields, so the first has been checked for all.
                Ok(_) if task.puzzle().is_some() => {}
                Ok(env) => drop(env.opening(&**task)?),
                Err(_) => environments.load_env_of(task)?,
            }
        }
        Ok(environments)
    }

    fn load_env_of(&mut self, task: &EnvTask) -> Result<()> {
        let Job { config, host, cancellation, .. } = self.job;
        let env_config = config.env_named(task.env.as_deref())?;
        let env =
            LoadedEnv::load(env_config, &host.python, cancellation, host.progress.shared_warner())?;
        self.preambles.push(Preamble::of(&env.opening(&**task)?));
        self.loaded.push(env);
        Ok(())
    }

    /// The episode loop, with the config's budget.
    pub(crate) fn episodes(&self) -> EpisodeLoop<'a> {
        let limits = self.loaded.iter().filter_map(|env| env.config.settings.concurrency);
        EpisodeLoop {
            format: &self.job.model.format,
            budget: self.job.budget,
            segmenting: self.job.config.segmenting(),
            concurrency: limits.min().unwrap_or(usize::MAX),
            cancellation: &self.job.cancellation,
        }
    }

    /// Starts the sandbox and the games' engine if `tasks` need them, so that a failure is reported
    /// before a model is loaded.
    pub(crate) fn start<'t>(&self, tasks: impl IntoIterator<Item = &'t EnvTask>) -> Result<()> {
        self.builders(tasks).map(drop)
    }

    pub(crate) fn builder(&self, task: &EnvTask) -> Result<Arc<dyn EnvBuilder + '_>> {
        let env = self.env_of(task)?;
        let sandbox = if env.config.needs_sandbox() { Some(self.sandbox()?) } else { None };
        env.builder(Arc::clone(&task.task), sandbox, self.watcher)
    }

    pub(crate) fn builders<'t>(
        &self,
        tasks: impl IntoIterator<Item = &'t EnvTask>,
    ) -> Result<Vec<Arc<dyn EnvBuilder + '_>>> {
        tasks.into_iter().map(|task| self.builder(task)).collect()
    }

    /// A task's prompt, without what the `reset` of a class or a server adds.
    pub(crate) fn prompt(&self, task: &EnvTask) -> Result<Tokens> {
        let opening = self.env_of(task)?.opening(&**task)?;
        Ok(Segment::open(opening, &self.job.model.format)?.tokens)
    }

    pub(crate) fn prompt_lengths(&self, tasks: Vec<&EnvTask>) -> Result<Vec<usize>> {
        tasks.into_par_iter().map(|task| Ok(self.prompt(task)?.len())).collect()
    }

    pub(crate) fn preambles(&self) -> &[Preamble] {
        &self.preambles
    }

    /// What decides episodes and rewards, beside the harness's options and the budget. It is `None`
    /// for plain puzzles in one context, so that the fingerprints which runs have stored still hold.
    pub(crate) fn facts(&self) -> Option<Value> {
        let mut facts: Vec<Value> = self.loaded.iter().filter_map(LoadedEnv::facts).collect();
        facts.sort_by_cached_key(Value::to_string);
        facts.extend(self.job.config.segmenting().episode_tokens.map(|tokens| json!(tokens)));
        (!facts.is_empty()).then(|| facts.into())
    }

    /// The tasks whose prompts leave room for an answer, sorted by id.
    pub(crate) fn playable(&self, listed: Vec<Listed>) -> Result<Vec<Listed>> {
        let count = listed.len();
        let lengths = self.prompt_lengths(listed.iter().map(|(_, task)| task).collect())?;
        let fitting =
            listed.into_iter().zip(lengths).filter(|(_, length)| self.job.budget.admits(*length));
        let mut tasks: Vec<Listed> = fitting.map(|(task, _)| task).collect();

        if tasks.is_empty() {
            let message =
                format!("none of the {count} tasks has a prompt that leaves room for an answer");
            return Err(bad_input(message, "raise `episode.max_tokens`"));
        }
        if tasks.len() < count {
            let skipped = count - tasks.len();
            let warning =
                format!("{skipped} of {count} tasks are skipped: their prompts are too long");
            self.job.host.progress.warn(warning);
        }
        // A stage's fingerprint ignores the order of its tasks, so its random draws must too.
        tasks.sort_by(|a, b| a.1.id().cmp(b.1.id()));
        Ok(tasks)
    }

    fn env_of(&self, task: &EnvTask) -> Result<&LoadedEnv> {
        let found = self.loaded.iter().find(|env| env.config.name == task.env);
        found.with_context(|| format!("the environment of {} is not loaded", task.id()))
    }

    fn sandbox(&self) -> Result<&Sandbox> {
        if let Some(sandbox) = self.sandbox.get() {
            return Ok(sandbox);
        }
        let started = start_sandbox(self.job, &self.hidden)?;
        Ok(self.sandbox.get_or_init(|| started))
    }
}

/// Starts a sandbox that can see neither the run folder, nor the config's data and code, nor
/// `also_hidden`. All of those may hold answers.
pub(crate) fn start_sandbox(job: &Job, also_hidden: &[PathBuf]) -> Result<Sandbox> {
    let config = &job.config;
    if config.sandbox.isolation == Isolation::None {
        let warning =
            "isolation is off: the model's code can do all that you can, and read the answers";
        job.host.progress.warn(warning);
    }

    let envs = config.all_envs();
    let stored = config.task_sources().filter(|entry| entry.generate.is_none());
    let mut hidden: Vec<PathBuf> = stored.flat_map(|entry| Catalog::paths(&entry.source)).collect();
    hidden.extend_from_slice(also_hidden);
    hidden.extend(config.sft_data().into_iter().map(|data| data.source));
    hidden.extend_from_slice(&config.rl.hints.traces);
    hidden.extend(envs.iter().flat_map(|env| env.code_files()));
    hidden.push(config.run.dir.clone());

    let mut contents = Contents::hiding(hidden);
    for package in envs.iter().flat_map(|env| env.kind().0.hidden_packages()) {
        if !contents.hidden_packages.contains(package) {
            contents.hidden_packages.push(package);
        }
    }
    Sandbox::start(&config.sandbox.clone().or_python(job.host.python.clone()), contents)
}

/// Plays plain puzzles under the config's harness, without any code of the user's.
pub(crate) fn puzzle_runner<'a>(job: &'a Job, sandbox: &'a Sandbox) -> PuzzleRunner<'a> {
    PuzzleRunner {
        harness: job.config.harness.clone(),
        budget: job.budget,
        format: &job.model.format,
        sandbox,
        halt: &job.cancellation,
    }
}
