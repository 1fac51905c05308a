//! An environment whose code has been imported and checked.

use arc_data::files::is_bad_input;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use arc_data::files::{bad_input, suggest};
use arc_data::traces::Conversation;
use arc_rollout::{CancellationToken, EnvBuilder, tool_name};
use arc_sandbox::Isolation;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::EnvConfig;
use crate::episode::{Base, CustomTask};
use crate::games::{Engine, GameSettings, GameTask, Watcher};
use crate::puzzles::{PuzzleRunner, PythonTool};
use crate::rows::Row;
use crate::settings::EnvSettings;
use crate::task::{Content, EnvTask};
use crate::workers::{Warn, WorkerPool};

/// What a reward function can ask for of a puzzle.
const PUZZLE_FIELDS: [&str; 4] = ["id", "train", "test", "attempt"];

pub struct LoadedEnv {
    pub config: EnvConfig,
    workers: Option<WorkerPool>,
    code: Description,
    /// The schemas of the built-in tools, and then those of the user's.
    tools: Vec<Value>,
    python: PathBuf,
    /// Started for the first game.
    engine: OnceLock<Engine>,
}

/// What a worker finds in the user's code.
#[derive(Default, Deserialize)]
struct Description {
    tools: Vec<Value>,
    /// Each function, with an argument that a task's fields must supply.
    needs: Vec<(String, String)>,
    has_reward: bool,
    /// Of the modules that the config names.
    digest: String,
}

impl LoadedEnv {
    pub fn load(
        config: EnvConfig,
        python: &Path,
        cancellation: &CancellationToken,
        warn: Warn,
    ) -> Result<Self> {
        let start = || WorkerPool::start(&config, python, cancellation, warn);
        let workers = config.needs_workers().then(start).transpose()?;
        let code = workers.as_ref().map(describe).transpose()?.unwrap_or_default();
        let has_own_reward = config.has_puzzles() || config.has_games() || code.has_reward;
        if !has_own_reward && config.settings.rewards.is_empty() {
            let (class, section) =
                (config.settings.class.as_deref().unwrap_or_default(), config.section());
            let hint = format!("add that method, or name functions in `{section}.rewards`");
            return Err(bad_input(format!("{class} has no `get_reward`"), hint));
        }
        let (tools, mut names) =
            ([config.harness.tools(), code.tools.clone()].concat(), BTreeSet::new());
        if let Some(name) = tools.iter().map(tool_name).find(|name| !names.insert(*name)) {
            return Err(bad_input(format!("two tools are called `{name}`"), "rename one"));
        }
        Ok(Self {
            config,
            workers,
            code,
            tools,
            python: python.to_owned(),
            engine: OnceLock::new(),
        })
    }

    /// An episode's first messages, without what `reset` adds. Fails for a task that the code or
    /// the template cannot take.
    pub fn opening(&self, task: &EnvTask) -> Result<Conversation> {
        let fields: Vec<&str> = task
            .row()
            .map_or(PUZZLE_FIELDS.into(), |row| row.fields.keys().map(String::as_str).collect());
        if let Some((function, field)) =
            self.code.needs.iter().find(|(_, field)| !fields.contains(&&field[..]))
        {
            let message =
                format!("{function} needs `{field}`, and task {} has no such field", task.id());
            return Err(bad_input(message, suggest(field, fields)));
        }
        let messages = self.config.messages(task.input())?;
        Ok(Conversation {
            messages,
            tools: self.config.announced(&self.tools),
            ..Conversation::default()
        })
    }

    /// `runner` is needed if [`EnvConfig::needs_sandbox`]. `watcher` is shown a game's steps.
    pub fn builder<'a>(
        &'a self,
        task: &'a EnvTask,
        runner: Option<PuzzleRunner<'a>>,
        watcher: Option<Watcher<'a>>,
    ) -> Result<Box<dyn EnvBuilder + 'a>> {
        let base = match &task.content {
            Content::Puzzle(problem) => {
                Base::Puzzle(runner.context("a puzzle needs a sandbox")?.task(problem))
            }
            Content::Row(row @ Row { game: Some(spec), .. }) => {
                let sandbox = runner.context("a game needs a sandbox")?.sandbox;
                let (settings, engine) = (&self.config.games, self.engine(sandbox.isolation())?);
                let is_stateful = self.config.harness.python == PythonTool::Stateful;
                Base::Game(row, GameTask { spec, settings, engine, sandbox, is_stateful, watcher })
            }
            Content::Row(row) => Base::Row(row, runner.map(|runner| runner.sandbox)),
        };
        let (config, workers) = (&self.config, self.workers.as_ref());
        Ok(match base {
            Base::Puzzle(builder) if config.is_plain() => Box::new(builder),
            base => Box::new(CustomTask { config, workers, tools: &self.tools, base }),
        })
    }

    /// What decides its episodes and their rewards, or `None` if the harness's options say it all.
    pub fn facts(&self) -> Option<Value> {
        let EnvSettings { url, reward_weights, own_reward_weight, pass_reward, rewards, .. } =
            &self.config.settings;
        let names: Vec<_> = rewards.iter().map(|name| name.rsplit(':').next()).collect();
        let scoring = json!([names, reward_weights, own_reward_weight, pass_reward]);
        let mut facts = json!([self.config.record(), self.tools, self.code.digest, url, scoring]);
        // Earlier releases gave reward functions other arguments, so what they stored is played again.
        if !rewards.is_empty() || url.is_some() {
            facts = json!([facts, "whole groups", self.config.settings.sum_rewards]);
        }
        if self.config.has_games() {
            let GameSettings { max_actions, reward, predictor, .. } = self.config.games;
            facts = json!([facts, max_actions, reward, predictor]);
        }
        (!self.config.is_plain()).then_some(facts)
    }

    fn engine(&self, isolation: Isolation) -> Result<&Engine> {
        if let Some(engine) = self.engine.get() {
            return Ok(engine);
        }
        let started = Engine::start(&self.config.games, isolation, &self.python)?;
        Ok(self.engine.get_or_init(|| started))
    }
}

fn describe(workers: &WorkerPool) -> Result<Description> {
    let mut worker = workers.lease()?;
    let description = worker.ask("starting the environment", &json!({"do": "describe"}));
    let description = description.map_err(|error| match is_bad_input(&error) {
        true => error,
        false => bad_input(format!("{error:#}"), "try the class by hand"),
    })?;
    worker.release();
    Ok(description)
}
