//! What a task is given to write its prompt and to build its environment.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use arc_sandbox::{Isolation, Sandbox};

use crate::games::engine::GameEngine;
use crate::games::game::Watcher;
use crate::games::settings::GameSettings;
use crate::harness::Harness;

/// The sections of the config that a task can read.
#[derive(Clone, Copy)]
pub struct TaskSettings<'a> {
    pub harness: &'a Harness,
    pub games: &'a GameSettings,
}

/// What the built-in environment of a task can use.
#[derive(Clone, Copy)]
pub struct EnvResources<'a> {
    pub settings: TaskSettings<'a>,
    /// Where the model's code runs. It is there if the environment has puzzles or the `python` tool.
    pub sandbox: Option<&'a Sandbox>,
    /// Is shown each step of a game.
    pub watcher: Option<Watcher<'a>>,
    pub(crate) game_engine: &'a LazyEngine,
}

/// The process that games run in, which is started for the first game.
pub(crate) struct LazyEngine {
    /// The interpreter that runs arc-train.
    python: PathBuf,
    engine: OnceLock<GameEngine>,
}

impl LazyEngine {
    pub(crate) fn new(python: PathBuf) -> Self {
        Self { python, engine: OnceLock::new() }
    }

    pub(crate) fn get(&self, settings: &GameSettings, isolation: Isolation) -> Result<&GameEngine> {
        if let Some(engine) = self.engine.get() {
            return Ok(engine);
        }
        let started = GameEngine::start(settings, isolation, &self.python)?;
        Ok(self.engine.get_or_init(|| started))
    }
}
