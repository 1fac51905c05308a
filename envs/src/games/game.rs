//! One play of a game: its legal actions, their count, and its result.

use anyhow::Result;
use arc_sandbox::excerpt;
use serde::{Deserialize, Serialize};

use crate::games::action::{Action, NAMES};
use crate::games::catalog::GameSpec;
use crate::games::engine::{Engine, GameProcess, Observation, State};
use crate::games::replay::Replay;
use crate::games::score::official_score;

/// What a player saw at the start, or after an action.
#[derive(Clone, Debug)]
pub struct Step {
    pub action: Option<Action>,
    pub observation: Observation,
}

/// Is shown each step as it happens, with the result so far.
pub type Watcher<'a> = &'a (dyn Fn(&Step, &GameResult) -> Result<()> + Sync);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GameResult {
    pub game: String,
    /// The official one, from 0 to 1.
    pub score: f64,
    pub levels: usize,
    pub levels_completed: usize,
    pub won: bool,
    /// Resets included.
    pub actions: usize,
    pub resets: usize,
    /// Those of each completed level.
    pub level_actions: Vec<usize>,
    /// A human's for each level, or in our own games the fewest that there can be.
    pub baseline_actions: Vec<usize>,
    /// Why the game did not start or go on. What was completed before still counts.
    pub error: Option<String>,
}

impl GameResult {
    pub fn unplayed(spec: &GameSpec) -> Self {
        let (game, baseline_actions) = (spec.id.clone(), spec.baseline.clone());
        let levels = spec.facts["grades"].as_array().map_or(baseline_actions.len(), Vec::len);
        Self { game, levels, baseline_actions, ..Self::default() }
    }
}

pub struct Game<'a> {
    process: GameProcess<'a>,
    max_actions: usize,
    watcher: Option<Watcher<'a>>,
    /// `None` if it did not start.
    last: Option<Step>,
    result: GameResult,
    pub(crate) replay: Replay,
    /// The model's turns so far.
    pub(crate) turn: usize,
}

impl<'a> Game<'a> {
    /// An `Err` is a failure of ours. A game that fails is over, and its result says why.
    pub fn start(
        engine: &'a Engine,
        spec: &GameSpec,
        max_actions: usize,
        watcher: Option<Watcher<'a>>,
    ) -> Result<Self> {
        let (process, replay) = (engine.open(), Replay::default());
        let result = GameResult::unplayed(spec);
        let mut game = Self { process, max_actions, watcher, last: None, result, replay, turn: 0 };
        let started = match &spec.request {
            Ok(request) => game.process.start(request)?,
            Err(cause) => Err(cause.clone()),
        };
        match started {
            Ok(started) => {
                if spec.facts["family"].is_string() {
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

    /// `None` if it did not start.
    pub fn last(&self) -> Option<&Step> {
        self.last.as_ref()
    }

    pub fn result(&self) -> &GameResult {
        &self.result
    }

    pub fn actions_left(&self) -> usize {
        self.max_actions - self.result.actions
    }

    /// It is won, it has crashed, or no action is left.
    pub fn is_over(&self) -> bool {
        self.result.won || self.result.error.is_some() || self.actions_left() == 0
    }

    /// Takes an action, and counts it. The inner error says why there is no step: an illegal action
    /// never reaches the game, and is not counted.
    pub fn act(&mut self, action: Action) -> Result<Result<Step, String>> {
        if let Some(refusal) = self.refusal(action) {
            return Ok(Err(refusal));
        }
        self.result.actions += 1;
        self.result.resets += usize::from(action == Action::Reset);
        match self.process.step(action)? {
            Ok(observation) => {
                let step = Step { action: Some(action), observation };
                self.record(step.clone()).map(|()| Ok(step))
            }
            Err(cause) => {
                self.fail(&format!("crashed at `{action}`"), &cause);
                // Its message may hold the game's hidden state, so the player does not get it.
                Ok(Err("the game has crashed".to_owned()))
            }
        }
    }

    fn refusal(&self, action: Action) -> Option<String> {
        match self.last.as_ref().map(|step| &step.observation).filter(|_| !self.is_over()) {
            None => Some("the game has ended".to_owned()),
            Some(seen) if seen.allows(action) => None,
            Some(seen) if seen.state == State::GameOver => {
                Some("the level is lost, and only reset goes on".to_owned())
            }
            Some(seen) => Some(format!("the available actions are {}", available(seen))),
        }
    }

    fn record(&mut self, step: Step) -> Result<()> {
        let (result, seen) = (&mut self.result, &step.observation);
        let before = self.last.as_ref().map(|last| &last.observation);
        if seen.levels_completed != before.map_or(0, |before| before.levels_completed) {
            let earlier: usize = result.level_actions.iter().sum();
            result.level_actions.push(result.actions - earlier);
            result.score = official_score(&result.level_actions, &result.baseline_actions);
        }
        result.levels_completed = seen.levels_completed.min(result.levels);
        result.won = seen.state == State::Win;
        self.replay.add(before.map(|before| &before.frame), step.action, seen, self.turn);
        let step = self.last.insert(step);
        self.watcher.map_or(Ok(()), |watch| watch(step, result))
    }

    fn fail(&mut self, when: &str, cause: &str) {
        self.result.error = Some(format!("the game {when}: {}", excerpt(cause, 400)));
    }
}

/// The names of the actions that a game offers.
pub(crate) fn available(seen: &Observation) -> String {
    let ids = seen.available_actions.iter().filter(|id| **id != 0).chain([&0]);
    Vec::from_iter(ids.filter_map(|&id| NAMES.get(usize::from(id)).copied())).join(", ")
}
