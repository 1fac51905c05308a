//! One playthrough of a game. It refuses illegal actions, counts the legal ones, and keeps the
//! score.

use anyhow::Result;
use arc_sandbox::excerpt;
use serde::{Deserialize, Serialize};

use crate::games::action::{Action, NAMES};
use crate::games::catalog::GameSpec;
use crate::games::engine::{GameEngine, GameProcess, Observation, State};
use crate::games::replay::Replay;
use crate::games::score::official_score;

/// What a player saw at the start, or after an action.
#[derive(Clone, Debug)]
pub struct Step {
    /// `None` at the start of the game.
    pub action: Option<Action>,
    pub observation: Observation,
}

/// A callback that receives each step as it happens, with the result so far.
pub type Watcher<'a> = &'a (dyn Fn(&Step, &GameResult) -> Result<()> + Sync);

/// How a playthrough went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GameResult {
    pub game: String,
    /// ARC-AGI-3's official score, from 0 to 1.
    pub score: f64,
    pub levels: usize,
    pub levels_completed: usize,
    pub won: bool,
    /// How many actions were taken, including resets.
    pub actions: usize,
    pub resets: usize,
    /// How many actions each completed level took.
    pub level_actions: Vec<usize>,
    /// How many actions a human takes for each level. In a generated game, the fewest possible.
    pub baseline_actions: Vec<usize>,
    /// Why the game failed to start or crashed. Levels completed before a crash still count.
    pub error: Option<String>,
}

impl GameResult {
    /// The result before any action has been taken.
    pub fn unplayed(spec: &GameSpec) -> Self {
        Self {
            game: spec.id.clone(),
            levels: spec.facts["grades"].as_array().map_or(spec.baseline.len(), Vec::len),
            baseline_actions: spec.baseline.clone(),
            ..Self::default()
        }
    }
}

/// A game in progress.
pub struct Game<'a> {
    process: GameProcess<'a>,
    max_actions: usize,
    watcher: Option<Watcher<'a>>,
    /// The latest step, or `None` if the game did not start.
    last: Option<Step>,
    result: GameResult,
    pub(crate) replay: Replay,
    /// How many turns the model has begun.
    pub(crate) turn: usize,
}

impl<'a> Game<'a> {
    /// An `Err` is a failure of the sandbox or of the watcher. If the game's own code fails, the
    /// game is returned as over, and its result says why.
    pub fn start(
        engine: &'a GameEngine,
        spec: &GameSpec,
        max_actions: usize,
        watcher: Option<Watcher<'a>>,
    ) -> Result<Self> {
        let mut game = Self {
            process: engine.open(),
            max_actions,
            watcher,
            last: None,
            result: GameResult::unplayed(spec),
            replay: Replay::default(),
            turn: 0,
        };

        let started = match &spec.request {
            Ok(request) => game.process.start(request)?,
            Err(cause) => Err(cause.clone()),
        };
        match started {
            Ok(started) => {
                let is_generated = spec.facts["family"].is_string();
                if is_generated {
                    game.result.baseline_actions = started.baseline.unwrap_or_default();
                }
                if game.result.levels == 0 {
                    game.result.levels = started.observation.levels;
                }
                game.record(Step { action: None, observation: started.observation })?;
            }
            Err(cause) => game.fail("did not start", &cause),
        }
        Ok(game)
    }

    /// The latest step, or `None` if the game did not start.
    pub fn last(&self) -> Option<&Step> {
        self.last.as_ref()
    }

    pub fn result(&self) -> &GameResult {
        &self.result
    }

    pub fn actions_left(&self) -> usize {
        self.max_actions - self.result.actions
    }

    /// Whether the game is won, has crashed, or has no actions left.
    pub fn is_over(&self) -> bool {
        self.result.won || self.result.error.is_some() || self.actions_left() == 0
    }

    /// Takes an action and counts it. The inner error tells the player why there is no new step. An
    /// illegal action never reaches the game, and is not counted.
    pub fn act(&mut self, action: Action) -> Result<Result<Step, String>> {
        if let Some(refusal) = self.refusal(action) {
            return Ok(Err(refusal));
        }

        self.result.actions += 1;
        self.result.resets += usize::from(action == Action::Reset);
        match self.process.step(action)? {
            Ok(observation) => {
                let step = Step { action: Some(action), observation };
                self.record(step.clone())?;
                Ok(Ok(step))
            }
            Err(cause) => {
                self.fail(&format!("crashed at `{action}`"), &cause);
                // The cause may reveal the game's hidden state, so the player is not told it.
                Ok(Err("the game has crashed".to_owned()))
            }
        }
    }

    /// Why the action is illegal, or `None` if it is legal.
    fn refusal(&self, action: Action) -> Option<String> {
        let observation = match &self.last {
            Some(step) if !self.is_over() => &step.observation,
            _ => return Some("the game has ended".to_owned()),
        };
        if observation.allows(action) {
            None
        } else if observation.state == State::GameOver {
            Some("the level is lost, and only reset goes on".to_owned())
        } else {
            Some(format!("the available actions are {}", available(observation)))
        }
    }

    /// Updates the result and the replay with a new step, and tells the watcher.
    fn record(&mut self, step: Step) -> Result<()> {
        let result = &mut self.result;
        let observation = &step.observation;
        let previous = self.last.as_ref().map(|last| &last.observation);

        let completed_before = previous.map_or(0, |previous| previous.levels_completed);
        if observation.levels_completed != completed_before {
            let actions_in_earlier_levels: usize = result.level_actions.iter().sum();
            result.level_actions.push(result.actions - actions_in_earlier_levels);
            result.score = official_score(&result.level_actions, &result.baseline_actions);
        }
        result.levels_completed = observation.levels_completed.min(result.levels);
        result.won = observation.state == State::Win;

        let previous_frame = previous.map(|previous| &previous.frame);
        self.replay.add(previous_frame, step.action, observation, self.turn);

        let step = self.last.insert(step);
        if let Some(watcher) = self.watcher {
            watcher(step, result)?;
        }
        Ok(())
    }

    fn fail(&mut self, what_happened: &str, cause: &str) {
        self.result.error = Some(format!("the game {what_happened}: {}", excerpt(cause, 400)));
    }
}

/// Lists the names of the actions that a game offers, with the reset last.
pub(crate) fn available(observation: &Observation) -> String {
    let reset = Action::Reset.id();
    let offered = observation.available_actions.iter().copied().filter(|&id| id != reset);
    let names: Vec<&str> =
        offered.chain([reset]).filter_map(|id| NAMES.get(usize::from(id)).copied()).collect();
    names.join(", ")
}
