//! An environment whose code has been imported and checked.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arc_data::files::{bad_input, is_bad_input, suggest};
use arc_data::traces::Conversation;
use arc_rollout::{CancellationToken, EnvBuilder, tool_name};
use arc_sandbox::{Isolation, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::EnvConfig;
use crate::episode::TaskEnvBuilder;
use crate::games::{Engine, Watcher};
use crate::settings::EnvSettings;
use crate::task::Task;
use crate::workers::{Warn, WorkerPool};

pub struct LoadedEnv {
    pub config: EnvConfig,
    pub(crate) workers: Option<WorkerPool>,
    code: Description,
    /// The schemas of the built-in tools, and then those of the user's.
    pub(crate) tools: Vec<Value>,
    python: PathBuf,
    /// Started for the first game.
    engine: OnceLock<Engine>,
}

/// What the built-in environment of a task can use.
#[derive(Clone, Copy)]
pub struct EnvResources<'a> {
    pub config: &'a EnvConfig,
    /// Where the model's code runs. It is there if [`EnvConfig::needs_sandbox`].
    pub sandbox: Option<&'a Sandbox>,
    /// Is shown each step of a game.
    pub watcher: Option<Watcher<'a>>,
    pub(crate) loaded: &'a LoadedEnv,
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
        let has_own_reward = config.kind().reward_name(&config).is_some() || code.has_reward;
        if !has_own_reward && config.settings.rewards.is_empty() {
            let (class, section) =
                (config.settings.class.as_deref().unwrap_or_default(), config.section());
            let hint = format!("add that method, or name functions in `{section}.rewards`");
            return Err(bad_input(format!("{class} has no `get_reward`"), hint));
        }
        let (tools, mut names) =
            ([config.harness.built_in_tools(), code.tools.clone()].concat(), BTreeSet::new());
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
    pub fn opening(&self, task: &dyn Task) -> Result<Conversation> {
        if !self.code.needs.is_empty() {
            self.check_fields(task)?;
        }
        Ok(Conversation {
            messages: self.config.opening_messages(task)?,
            tools: self.config.harness.announced(&self.tools),
            ..Conversation::default()
        })
    }

    /// Fails if one of the user's functions has an argument that the task has no field for.
    fn check_fields(&self, task: &dyn Task) -> Result<()> {
        let fields = task.field_names();
        for (function, field) in &self.code.needs {
            if !fields.contains(field) {
                let message =
                    format!("{function} needs `{field}`, and task {} has no such field", task.id());
                return Err(bad_input(message, suggest(field, fields.iter().map(String::as_str))));
            }
        }
        Ok(())
    }

    /// What makes an environment for each episode of `task`. `sandbox` must be given if
    /// [`EnvConfig::needs_sandbox`]. `watcher` is shown a game's steps.
    pub fn builder<'a>(
        &'a self,
        task: Arc<dyn Task>,
        sandbox: Option<&'a Sandbox>,
        watcher: Option<Watcher<'a>>,
    ) -> Result<Arc<dyn EnvBuilder + 'a>> {
        let resources = EnvResources { config: &self.config, sandbox, watcher, loaded: self };
        Ok(Arc::new(TaskEnvBuilder::new(task, resources)?))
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
        let of_kind = self.config.kind().deciding_settings(&self.config);
        if !of_kind.is_empty() {
            facts = [facts].into_iter().chain(of_kind).collect();
        }
        (!self.config.is_plain()).then_some(facts)
    }
}

impl<'a> EnvResources<'a> {
    /// The process that games run in, which is started for the first game.
    pub(crate) fn game_engine(&self, isolation: Isolation) -> Result<&'a Engine> {
        if let Some(engine) = self.loaded.engine.get() {
            return Ok(engine);
        }
        let started = Engine::start(&self.config.games, isolation, &self.loaded.python)?;
        Ok(self.loaded.engine.get_or_init(|| started))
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
