//! The processes in which games run. A game is others' code, so it is confined like a model's,
//! and what it says is checked.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, hint_of};
use arc_sandbox::{Contents, Isolation, Sandbox, SandboxSettings, Session, Start};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::games::action::Action;
use crate::games::frame::Frame;
use crate::games::settings::GameSettings;

macro_rules! module {
    ($file:literal) => {
        (
            concat!("arc_games.", $file),
            include_str!(concat!("../../../python/arc_train/games/", $file, ".py")),
        )
    };
}

const MODULES: [(&str, &str); 6] = [
    ("arc_games", ""),
    module!("rules"),
    module!("walking"),
    module!("clicking"),
    module!("generated"),
    module!("driver"),
];

/// Starts games. One serves all the threads of a job.
pub struct Engine {
    sandbox: Sandbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum State {
    NotFinished,
    Win,
    /// The level is lost, and only a reset goes on.
    GameOver,
}

/// All that a player is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    /// The board as the action has left it.
    pub frame: Frame,
    /// The frames before that one, if the action was animated.
    pub animation: Vec<Frame>,
    pub state: State,
    pub levels_completed: usize,
    pub levels: usize,
    /// By [`Action::id`], without the reset.
    pub available_actions: Vec<u8>,
}

impl Observation {
    pub fn allows(&self, action: Action) -> bool {
        let is_offered = self.available_actions.contains(&action.id());
        action == Action::Reset || (is_offered && self.state == State::NotFinished)
    }
}

#[derive(Deserialize)]
pub(crate) struct Started {
    pub(crate) observation: Observation,
    /// Of a game of ours: the length of each level's shortest solution.
    pub(crate) baseline: Option<Vec<usize>>,
}

/// One game. The inner errors are the game's own, and the outer ones ours.
pub(crate) struct GameProcess<'a>(Session<'a>);

impl Engine {
    /// `own_python` is the interpreter that runs arc-train.
    pub fn start(settings: &GameSettings, isolation: Isolation, own_python: &Path) -> Result<Self> {
        let python = settings.python.clone().unwrap_or_else(|| default_python(own_python));
        let confinement = SandboxSettings {
            isolation,
            python: Some(python),
            timeout_seconds: settings.timeout_seconds,
            ..SandboxSettings::default()
        };
        let contents = Contents { modules: MODULES.into(), ..Contents::default() };
        let reword = |error: anyhow::Error| match hint_of(&error) {
            Some(hint) if hint.contains("`sandbox.python`") => bad_input(
                format!("games cannot run: {}", error.root_cause()),
                "`games.python` must name Python 3.12 or later, with `pip install arcengine`",
            ),
            _ => error,
        };
        Ok(Self { sandbox: Sandbox::start(&confinement, contents).map_err(reword)? })
    }

    pub(crate) fn open(&self) -> GameProcess<'_> {
        GameProcess(self.sandbox.session(Start::default()))
    }
}

fn default_python(own: &Path) -> PathBuf {
    let beside = own.ancestors().nth(2).map(|environment| environment.join("games/bin/python"));
    beside.filter(|python| python.exists()).unwrap_or(own.to_owned())
}

impl GameProcess<'_> {
    pub(crate) fn start(&mut self, request: &Value) -> Result<Result<Started, String>> {
        self.0.load("from arc_games.driver import Driver\ndriver = Driver()")?;
        self.call("driver.start", request)
    }

    pub(crate) fn step(&mut self, action: Action) -> Result<Result<Observation, String>> {
        let data = match action {
            Action::Click { x, y } => json!({"x": x, "y": y}),
            _ => json!({}),
        };
        self.call("driver.step", &json!({"id": action.id(), "data": data}))
    }

    fn call<T: DeserializeOwned>(&mut self, name: &str, with: &Value) -> Result<Result<T, String>> {
        let read = |value| serde_json::from_value(value).map_err(|error| error.to_string());
        Ok(self.0.call(name, with)?.result.and_then(read))
    }
}
