//! An environment whose code has been imported and checked.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arc_data::files::{bad_input, is_bad_input, suggest};
use arc_data::traces::Conversation;
use arc_rollout::{CancellationToken, EnvBuilder, tool_name};
use arc_sandbox::Sandbox;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{EnvConfig, attribute_name};
use crate::episode::{TaskEnvBuilder, UserParts};
use crate::games::Watcher;
use crate::resources::{EnvResources, LazyEngine};
use crate::task::Task;
use crate::workers::{Warn, WorkerPool};

/// One environment of a config, ready to play tasks.
pub struct LoadedEnv {
    pub config: EnvConfig,
    /// The processes that run the user's code. `None` if the config names no code.
    workers: Option<WorkerPool>,
    code: Description,
    /// The schemas of the built-in tools, and then those of the user's.
    tools: Vec<Value>,
    game_engine: LazyEngine,
}

/// What a worker finds in the user's code.
#[derive(Default, Deserialize)]
struct Description {
    tools: Vec<Value>,
    /// Each argument that a task's fields must supply, as the function's name and the argument's name.
    needs: Vec<(String, String)>,
    /// Whether the class or the server gives a reward.
    has_reward: bool,
    /// A digest of the source of the modules that the config names.
    digest: String,
}

impl LoadedEnv {
    /// Imports the user's code, if the config names any, with the interpreter `python`. Fails if
    /// nothing gives a reward, or if two tools have the same name.
    pub fn load(
        config: EnvConfig,
        python: &Path,
        cancellation: &CancellationToken,
        warn: Warn,
    ) -> Result<Self> {
        let start = || WorkerPool::start(&config, python, cancellation, warn);
        let workers = config.needs_workers().then(start).transpose()?;
        let code = workers.as_ref().map(describe).transpose()?.unwrap_or_default();

        check_has_reward(&config, &code)?;

        let tools = [config.harness.built_in_tools(), code.tools.clone()].concat();
        check_tool_names(&tools)?;

        Ok(Self { config, workers, code, tools, game_engine: LazyEngine::new(python.to_owned()) })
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

    /// The builder that makes an environment for each episode of `task`. `sandbox` must be given if
    /// [`EnvConfig::needs_sandbox`]. `watcher` is shown each step of a game.
    pub fn builder<'a>(
        &'a self,
        task: Arc<dyn Task>,
        sandbox: Option<&'a Sandbox>,
        watcher: Option<Watcher<'a>>,
    ) -> Result<Arc<dyn EnvBuilder + 'a>> {
        let settings = self.config.task_settings();
        let resources = EnvResources { settings, sandbox, watcher, game_engine: &self.game_engine };
        let user_parts =
            UserParts { config: &self.config, workers: self.workers.as_ref(), tools: &self.tools };
        Ok(Arc::new(TaskEnvBuilder::new(task, user_parts, resources)?))
    }

    /// Everything that decides the environment's episodes and their rewards. A stored episode is played
    /// again once this has changed. `None` for plain puzzles, where the harness's record is enough.
    pub fn facts(&self) -> Option<Value> {
        if self.config.is_plain() {
            return None;
        }

        let settings = &self.config.settings;
        let reward_names: Vec<&str> =
            settings.rewards.iter().map(|name| attribute_name(name)).collect();
        let scoring = json!([
            reward_names,
            settings.reward_weights,
            settings.own_reward_weight,
            settings.pass_reward,
        ]);
        let mut facts =
            json!([self.config.record(), self.tools, self.code.digest, settings.url, scoring]);

        // Earlier releases gave reward functions other arguments, so what they stored is played again.
        if !settings.rewards.is_empty() || settings.url.is_some() {
            facts = json!([facts, "whole groups", settings.sum_rewards]);
        }

        let kind_settings = self.config.kind().deciding_settings(self.config.task_settings());
        if !kind_settings.is_empty() {
            facts = [facts].into_iter().chain(kind_settings).collect();
        }
        Some(facts)
    }
}

fn check_has_reward(config: &EnvConfig, code: &Description) -> Result<()> {
    let has_built_in_reward = config.kind().reward_name(config.task_settings()).is_some();
    if has_built_in_reward || code.has_reward || !config.settings.rewards.is_empty() {
        return Ok(());
    }

    let class = config.settings.class.as_deref().unwrap_or_default();
    let hint = format!("add that method, or name functions in `{}.rewards`", config.section());
    Err(bad_input(format!("{class} has no `get_reward`"), hint))
}

fn check_tool_names(tools: &[Value]) -> Result<()> {
    let mut seen = BTreeSet::new();
    for name in tools.iter().map(tool_name) {
        if !seen.insert(name) {
            return Err(bad_input(format!("two tools are called `{name}`"), "rename one"));
        }
    }
    Ok(())
}

/// Asks a worker what the user's code offers and needs.
fn describe(workers: &WorkerPool) -> Result<Description> {
    let mut worker = workers.lease()?;
    let description = worker.ask("starting the environment", &json!({"do": "describe"}));
    let description = description.map_err(|error| {
        if is_bad_input(&error) {
            error
        } else {
            bad_input(format!("{error:#}"), "try the class by hand")
        }
    })?;
    worker.release();
    Ok(description)
}
