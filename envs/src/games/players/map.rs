//! The explorer's knowledge of one level: the graph of states, the ranking of untried actions, and
//! the forecasts of where those actions lead. [`Map::add`] keeps the three in step.

use rand_chacha::ChaCha8Rng;

use crate::games::players::counters::Counters;
use crate::games::players::forecast::Forecasts;
use crate::games::players::graph::{Graph, RouteStep};
use crate::games::players::movement::Shifts;
use crate::games::players::predictor::Example;
use crate::games::players::ranking::Ranking;
use crate::games::{Action, Frame, Observation, State, Step, find_objects};

/// A level that is lost after fewer actions than this is assumed not to have run out of actions.
const MIN_ACTION_LIMIT: usize = 12;
/// The factor on the weight of an action that has lost the level, but perhaps only by coming too
/// late.
const LATE_LOSS_PENALTY: f32 = 0.3;
/// Routes rely on a forecast only if forecasts with its basis are wrong less often than this.
const MAX_TRUSTED_ERROR_RATE: f32 = 0.3;

/// Everything that follows from a level's history, given the counters and the pieces' shifts.
#[derive(Default)]
pub(crate) struct Map {
    pub(crate) graph: Graph,
    pub(crate) ranking: Ranking,
    forecasts: Forecasts,
    pub(crate) shifts: Shifts,
    pub(crate) current_state: usize,
    /// How many actions have had an effect since the last reset.
    pub(crate) life_length: usize,
    /// The highest `life_length` so far.
    pub(crate) longest_life: usize,
    /// Whether an action that was safe before has lost the level. The level then seems to limit the
    /// number of actions, and no route should go beyond `longest_life`.
    pub(crate) has_action_limit: bool,
    /// The length of the level's history when this map was built.
    pub(crate) steps_at_build: usize,
}

impl Map {
    pub(crate) fn new(ranking: Ranking, shifts: Shifts, steps_at_build: usize) -> Self {
        Self { ranking, shifts, steps_at_build, ..Self::default() }
    }

    /// Adds the level's next step. If the step's action was untried, returns a training example for
    /// the predictor.
    pub(crate) fn add(
        &mut self,
        step: &Step,
        counters: &Counters,
        rng: &mut ChaCha8Rng,
    ) -> Option<Example> {
        let from = self.current_state;
        let action = step.action.filter(|action| *action != Action::Reset);
        if let Some(action) = action
            && step.observation.state == State::GameOver
        {
            return self.record_loss(action);
        }

        let board = counters.hide(&step.observation.frame);
        let (to, is_new) = self.graph.find_or_add(&board);
        self.current_state = to;
        if is_new {
            let arrival = action.map(|action| RouteStep { from, action });
            self.add_current_state(board, &step.observation, arrival, counters, rng);
        }

        let Some(action) = action else {
            // The level has begun, or has been reset.
            self.graph.start = to;
            self.life_length = 0;
            return None;
        };

        let has_effect = to != from;
        self.graph.connect(from, action, to);
        self.ranking.check_forecast(from, action, to);
        if has_effect {
            self.life_length += 1;
            self.longest_life = self.longest_life.max(self.life_length);
            self.forecasts.learn(from, action, to);
        }

        let gain = if is_new {
            1.0
        } else if has_effect {
            0.5
        } else {
            0.0
        };
        let input = self.ranking.record_try(from, action, gain);
        self.apply_new_forecasts();
        input.map(|input| Example { input, has_effect })
    }

    /// Adds the state that the graph has just gained to the ranking and the forecasts.
    fn add_current_state(
        &mut self,
        board: Frame,
        observation: &Observation,
        arrival: Option<RouteStep>,
        counters: &Counters,
        rng: &mut ChaCha8Rng,
    ) {
        let keys_and_click = Action::KEYS.into_iter().chain([Action::click(0)]);
        let available: Vec<Action> =
            keys_and_click.filter(|&action| observation.allows(action)).collect();
        let objects = find_objects(&board, |pixel| counters.mask[pixel]);
        self.ranking.add_state(&board, &objects, &available, &self.shifts, rng);

        let choices = &self.ranking.states[self.current_state].choices;
        let actions = choices.iter().map(|choice| choice.action);
        self.forecasts.add_state(board, objects, actions, arrival, &self.shifts);
    }

    /// Gives each untried action its first forecast, and adds the trusted forecasts to the graph.
    fn apply_new_forecasts(&mut self) {
        for link in self.forecasts.take_new_links() {
            let is_trusted = self.ranking.forecast_error_rate(link.basis) < MAX_TRUSTED_ERROR_RATE;
            let choice = self.ranking.untried_choice(link.from, link.action);
            if let Some(choice) = choice
                && choice.forecast.is_none()
            {
                choice.forecast = Some(link);
                if is_trusted {
                    self.graph.connect(link.from, link.action, link.to);
                }
            }
        }
    }

    /// Records that an action has lost the level. Late in a life the level may just have run out of
    /// actions, so an untried action then gets a second chance.
    fn record_loss(&mut self, action: Action) -> Option<Example> {
        let state = self.current_state;
        let may_be_out_of_actions = self.life_length >= MIN_ACTION_LIMIT;
        let choices = &mut self.ranking.states[state].choices;
        let choice = choices.iter_mut().find(|choice| choice.action == action)?;
        if choice.is_tried {
            self.has_action_limit |= may_be_out_of_actions;
            return None;
        }
        if may_be_out_of_actions && !choice.has_lost {
            choice.has_lost = true;
            choice.weight *= LATE_LOSS_PENALTY;
            return None;
        }

        // This cancels any edge that a forecast has given the action.
        self.graph.connect(state, action, state);
        let input = self.ranking.record_try(state, action, 0.0)?;
        Some(Example { input, has_effect: false })
    }
}
