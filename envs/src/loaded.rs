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

use crate::config::EnvConfig;
use crate::episode::{TaskEnvBuilder, UserParts};
use crate::games::Watcher;
use crate::resources::{EnvResources, LazyEngine};
use crate::settings::EnvSettings;
use crate::task::Task;
use crate::workers::{Warn, WorkerPool};

pub struct LoadedEnv {
    pub config: EnvConfig,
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
        let has_own_reward =
            config.kind().reward_name(config.task_settings()).is_some() || code.has_reward;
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

    /// What makes an environment for each episode of `task`. `sandbox` must be given if
    /// [`EnvConfig::needs_sandbox`]. `watcher` is shown a game's steps.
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
        let of_kind = self.config.kind().deciding_settings(self.config.task_settings());
        if !of_kind.is_empty() {
            facts = [facts].into_iter().chain(of_kind).collect();
        }
        (!self.config.is_plain()).then_some(facts)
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
