//! The environments that a job's tasks are played in, with the user's code loaded and checked.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use arc_data::files::bad_input;
use arc_envs::games::Watcher;
use arc_envs::{EnvTask, LoadedEnv, Preamble};
use arc_masking::Tokens;
use arc_rollout::{EnvBuilder, EpisodeLoop, Segment};
use arc_sandbox::Sandbox;
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::setup::datasets::Listed;
use crate::setup::puzzles::Puzzles;

pub struct Environments<'a> {
    puzzles: Puzzles<'a>,
    loaded: Vec<LoadedEnv>,
    /// Of each one's first task.
    preambles: Vec<Preamble>,
    /// Started for the first task that needs it.
    sandbox: OnceLock<Sandbox>,
    /// What it must not see, beside the config's data.
    pub hidden: Vec<PathBuf>,
    /// Is shown each step of a game.
    pub watcher: Option<Watcher<'a>>,
}

impl<'a> Environments<'a> {
    /// Those of `tasks`. Fails for a task that its environment cannot take.
    pub fn load<'t>(
        puzzles: Puzzles<'a>,
        tasks: impl IntoIterator<Item = &'t EnvTask>,
    ) -> Result<Self> {
        let (loaded, preambles, sandbox, hidden, watcher) = Default::default();
        let mut all = Self { puzzles, loaded, preambles, sandbox, hidden, watcher };
        for task in tasks {
            if all.of(task).is_err() {
                let config = puzzles.config.env_named(task.env.as_deref())?;
                let warn = puzzles.progress.shared_warner();
                let env = LoadedEnv::load(config, puzzles.python, puzzles.cancellation, warn)?;
                all.preambles.push(Preamble::of(&env.opening(task)?));
                all.loaded.push(env);
            } else if task.row().is_some() {
                all.of(task)?.opening(task)?;
            }
        }
        Ok(all)
    }

    pub fn episodes(&self) -> EpisodeLoop<'a> {
        let Puzzles { config, format, budget, cancellation, .. } = self.puzzles;
        let limits = self.loaded.iter().filter_map(|env| env.config.settings.concurrency);
        let mut episodes = EpisodeLoop::new(format, budget, cancellation);
        (episodes.segmenting, episodes.concurrency) =
            (config.segmenting(), limits.min().unwrap_or(usize::MAX));
        episodes
    }

    /// Starts the sandbox and the games' engine if these need them, so that a failure is reported
    /// before a model is loaded.
    pub fn start<'t>(&'t self, tasks: impl IntoIterator<Item = &'t EnvTask>) -> Result<()> {
        self.builders(tasks).map(drop)
    }

    pub fn builders<'t>(
        &'t self,
        tasks: impl IntoIterator<Item = &'t EnvTask>,
    ) -> Result<Vec<Box<dyn EnvBuilder + 't>>> {
        let builder = |task| {
            let env = self.of(task)?;
            let sandbox = env.config.needs_sandbox().then(|| self.sandbox()).transpose()?;
            env.builder(task, sandbox.map(|sandbox| self.puzzles.runner(sandbox)), self.watcher)
        };
        tasks.into_iter().map(builder).collect()
    }

    /// Without what a class's or a server's `reset` adds.
    pub fn prompt(&self, task: &EnvTask) -> Result<Tokens> {
        Ok(Segment::open(self.of(task)?.opening(task)?, self.puzzles.format)?.tokens)
    }

    /// The system prompt and the tools that each environment shows a model.
    pub fn preambles(&self) -> &[Preamble] {
        &self.preambles
    }

    /// What decides episodes and rewards, beside the harness's options and the budget. `None` for
    /// plain puzzles in one context, so that the fingerprints which runs have stored still hold.
    pub fn facts(&self) -> Option<Value> {
        let mut facts: Vec<Value> = self.loaded.iter().filter_map(LoadedEnv::facts).collect();
        facts.sort_by_cached_key(Value::to_string);
        facts.extend(self.puzzles.config.segmenting().episode_tokens.map(|tokens| json!(tokens)));
        (!facts.is_empty()).then(|| facts.into())
    }

    /// Those whose prompts leave room for an answer, sorted by id.
    pub fn playable(&self, all: Vec<Listed>) -> Result<Vec<Listed>> {
        let (count, lengths) =
            (all.len(), self.prompt_lengths(all.iter().map(|(_, task)| task).collect())?);
        let playable =
            all.into_iter().zip(lengths).filter(|(_, length)| self.puzzles.budget.admits(*length));
        let mut tasks: Vec<Listed> = playable.map(|(task, _)| task).collect();
        if tasks.is_empty() {
            let message =
                format!("none of the {count} tasks has a prompt that leaves room for an answer");
            return Err(bad_input(message, "raise `episode.max_tokens`"));
        }
        if tasks.len() < count {
            let skipped = count - tasks.len();
            self.puzzles.progress.warn(format!(
                "{skipped} of {count} tasks are skipped: their prompts are too long"
            ));
        }
        // As the fingerprint ignores the order of the tasks, so must the draws.
        tasks.sort_by(|a, b| a.1.id().cmp(b.1.id()));
        Ok(tasks)
    }

    pub fn prompt_lengths(&self, tasks: Vec<&EnvTask>) -> Result<Vec<usize>> {
        tasks.into_par_iter().map(|task| Ok(self.prompt(task)?.len())).collect()
    }

    fn of(&self, task: &EnvTask) -> Result<&LoadedEnv> {
        let found = self.loaded.iter().find(|env| env.config.name == task.env);
        found.with_context(|| format!("the environment of {} is not loaded", task.id()))
    }

    fn sandbox(&self) -> Result<&Sandbox> {
        if let Some(sandbox) = self.sandbox.get() {
            return Ok(sandbox);
        }
        let started = self.puzzles.start_sandbox(&self.hidden)?;
        Ok(self.sandbox.get_or_init(|| started))
    }
}
