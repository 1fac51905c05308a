//! Runs games in sandboxed Python processes. A game is third-party code, so it is confined like a
//! model's code, and its replies are validated.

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

/// Embeds one of the games' Python files, as a pair of the module's name and its source.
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

/// Starts games. All the threads of a job share one engine.
pub struct GameEngine {
    sandbox: Sandbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum State {
    NotFinished,
    Win,
    /// The level is lost, and the only legal action is a reset.
    GameOver,
}

/// Everything that a player is told after an action.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    /// The board as the action has left it.
    pub frame: Frame,
    /// The frames that came before `frame`, if the action was animated.
    pub animation: Vec<Frame>,
    pub state: State,
    pub levels_completed: usize,
    pub levels: usize,
    /// The [`Action::id`] of each action that the game offers, without the reset.
    pub available_actions: Vec<u8>,
}

impl Observation {
    /// Whether the action is legal. A reset always is.
    pub fn allows(&self, action: Action) -> bool {
        let is_offered = self.available_actions.contains(&action.id());
        action == Action::Reset || (is_offered && self.state == State::NotFinished)
    }
}

/// The driver's reply when a game has started.
#[derive(Deserialize)]
pub(crate) struct Started {
    pub(crate) observation: Observation,
    /// For a generated game, the length of each level's shortest solution.
    pub(crate) baseline: Option<Vec<usize>>,
}

/// The process of one running game. Its methods return nested results: the outer error is a failure
/// of the sandbox, and the inner error is a failure of the game's code.
pub(crate) struct GameProcess<'a>(Session<'a>);

impl GameEngine {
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
        let blame_games_setting = |error: anyhow::Error| match hint_of(&error) {
            Some(hint) if hint.contains("`sandbox.python`") => bad_input(
                format!("games cannot run: {}", error.root_cause()),
                "`games.python` must name Python 3.12 or later, with `pip install arcengine`",
            ),
            _ => error,
        };
        Ok(Self { sandbox: Sandbox::start(&confinement, contents).map_err(blame_games_setting)? })
    }

    pub(crate) fn open(&self) -> GameProcess<'_> {
        GameProcess(self.sandbox.session(Start::default()))
    }
}

/// Prefers the interpreter that `scripts/setup-games` installs inside arc-train's virtual
/// environment.
fn default_python(own_python: &Path) -> PathBuf {
    let environment = own_python.ancestors().nth(2);
    let games_python = environment.map(|folder| folder.join("games/bin/python"));
    games_python.filter(|python| python.exists()).unwrap_or(own_python.to_owned())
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

    fn call<T: DeserializeOwned>(
        &mut self,
        function: &str,
        argument: &Value,
    ) -> Result<Result<T, String>> {
        let reply = self.0.call(function, argument)?.result;
        Ok(reply.and_then(|value| serde_json::from_value(value).map_err(|error| error.to_string())))
    }
}
