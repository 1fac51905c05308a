//! Games as a kind of task.

use std::sync::Arc;

use anyhow::{Context, Result};
use arc_data::traces::Message;
use arc_rollout::EnvBuilder;
use serde_json::{Value, json};

use crate::games::catalog::{GameSpec, find_games, generate_games};
use crate::games::env::GameEnvBuilder;
use crate::games::prompt::{instructions, wording_digest};
use crate::harness::PythonTool;
use crate::kind::{TaskKind, TaskReading};
use crate::puzzles::generators::Generation;
use crate::resources::{EnvResources, TaskSettings};
use crate::rows::key_of_fields;
use crate::source::TaskSource;
use crate::task::Task;

pub(crate) struct Games;

/// A game, under the id that it has in a list of tasks.
#[derive(Debug)]
pub struct GameTask {
    id: String,
    spec: GameSpec,
}

/// The games of one entry of a `tasks` list.
pub fn games_of(source: &TaskSource) -> Result<Vec<GameSpec>> {
    let games = match &source.generate {
        Some(Generation { families, grades, count, max_side, seed }) => {
            generate_games(families, grades, *count, *max_side, *seed)?
        }
        None => find_games(source.source.as_ref())?,
    };
    source.pick(games, |game| &game.id)
}

impl TaskKind for Games {
    fn name(&self) -> &'static str {
        "games"
    }

    fn description(&self) -> &'static str {
        "ARC-AGI-3 games, and generated games like them. `[games]` has their settings."
    }

    fn read(&self, source: &TaskSource, _: TaskReading) -> Result<Vec<Arc<dyn Task>>> {
        let games = games_of(source)?.into_iter();
        Ok(games.map(|spec| Arc::new(GameTask::from(spec)) as Arc<dyn Task>).collect())
    }

    fn check_generation(&self, source: &TaskSource) -> Result<()> {
        games_of(source).map(drop)
    }

    fn how_to_list_tasks(&self) -> &'static str {
        "name a folder of games there, or add `generate = {}`"
    }

    fn reward_name(&self, settings: TaskSettings) -> Option<&'static str> {
        Some(settings.games.reward.name())
    }

    fn has_python_tool(&self) -> bool {
        true
    }

    fn has_built_in_teacher(&self) -> bool {
        true
    }

    /// Our own package holds the rules of the generated games.
    fn hidden_packages(&self) -> &'static [&'static str] {
        &["arc_train"]
    }

    fn wording_digest(&self) -> Option<String> {
        Some(wording_digest())
    }

    fn deciding_settings(&self, settings: TaskSettings) -> Vec<Value> {
        let games = settings.games;
        vec![json!(games.max_actions), json!(games.reward), json!(games.predictor)]
    }
}

impl From<GameSpec> for GameTask {
    fn from(spec: GameSpec) -> Self {
        Self { id: spec.id.clone(), spec }
    }
}

impl Task for GameTask {
    fn id(&self) -> &str {
        &self.id
    }

    fn renamed(&self, id: String) -> Arc<dyn Task> {
        Arc::new(Self { id, spec: self.spec.clone() })
    }

    fn to_json(&self) -> Value {
        self.spec.facts.clone()
    }

    fn prompt(&self, settings: TaskSettings) -> Vec<Message> {
        vec![Message::User(instructions(settings.harness.prompt).to_owned())]
    }

    fn environment<'a>(&self, resources: EnvResources<'a>) -> Result<Box<dyn EnvBuilder + 'a>> {
        let sandbox = resources.sandbox.context("a game needs a sandbox")?;
        Ok(Box::new(GameEnvBuilder {
            spec: self.spec.clone(),
            settings: resources.settings.games,
            engine: resources.game_engine.get(resources.settings.games, sandbox.isolation())?,
            sandbox,
            is_stateful: resources.settings.harness.python == PythonTool::Stateful,
            watcher: resources.watcher,
        }))
    }

    fn overlap_key(&self) -> Option<String> {
        let fields = self.spec.facts.as_object().cloned().unwrap_or_default();
        let is_padded = false;
        Some(key_of_fields(fields, is_padded))
    }

    /// All games have the same prompt.
    fn has_distinct_prompt(&self) -> bool {
        false
    }

    fn opens_with_observation(&self) -> bool {
        true
    }
}
