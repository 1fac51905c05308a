//! Explores a level as a graph of states. The explorer repeatedly walks to the untried action that
//! has the highest value relative to the number of actions needed to get there.

use std::cmp::Ordering;
use std::collections::VecDeque;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::games::players::candidates::Target;
use crate::games::players::counters::Counters;
use crate::games::players::graph::RouteStep;
use crate::games::players::map::Map;
use crate::games::players::movement::Movement;
use crate::games::players::player::{PlannedActions, Player};
use crate::games::players::predictor::Predictor;
use crate::games::players::random::RandomPlayer;
use crate::games::players::ranking::{ChoiceId, Ranking};
use crate::games::{Action, Frame, LETTERS, Observation, SIDE, State, Step, find_objects};

/// When a route to a choice goes astray, the choice's weight is multiplied by this factor.
const FAILED_ROUTE_PENALTY: f32 = 0.5;

pub(crate) struct Explorer {
    counters: Counters,
    movement: Movement,
    predictor: Option<Predictor>,
    rng: ChaCha8Rng,
    /// Plays when no untried action can be reached.
    fallback: RandomPlayer,
    /// The steps of the current level, from which the map can be rebuilt.
    history: Vec<Step>,
    /// What earlier levels have shown about each class of action.
    inherited_ranking: Ranking,
    map: Map,
    /// Whether more has been learnt about counters or movement since the map was built.
    is_map_outdated: bool,
    /// The states that the current plan should pass through before its last action.
    expected_states: VecDeque<usize>,
    /// The untried action with which the current plan ends.
    destination: Option<ChoiceId>,
}

impl Explorer {
    pub(crate) fn new(seed: u64, has_predictor: bool) -> Self {
        Self {
            counters: Counters::new(),
            movement: Movement::default(),
            predictor: has_predictor.then(|| Predictor::new(seed)),
            rng: ChaCha8Rng::seed_from_u64(seed),
            fallback: RandomPlayer::new(seed),
            history: Vec::new(),
            inherited_ranking: Ranking::default(),
            map: Map::default(),
            is_map_outdated: false,
            expected_states: VecDeque::new(),
            destination: None,
        }
    }

    pub(crate) fn without_counters(&self, frame: &Frame) -> Frame {
        self.counters.hide(frame)
    }

    fn start_level(&mut self, observation: &Observation) {
        self.inherited_ranking = self.map.ranking.carried_over();
        self.history = vec![Step { action: None, observation: observation.clone() }];
        self.destination = None;
        self.rebuild_map();
    }

    fn learn_counters_and_movement(&mut self, before: &Frame, action: Action, after: &Frame) {
        self.is_map_outdated |= self.counters.learn(before, action, after);
        if !matches!(action, Action::Click { .. }) {
            let old_objects = find_objects(before, |pixel| self.counters.mask[pixel]);
            let new_objects = find_objects(after, |pixel| self.counters.mask[pixel]);
            self.movement.learn(&old_objects, action, &new_objects);
            self.is_map_outdated |= self.movement.shifts() != self.map.shifts;
        }
    }

    /// Replays the level's history into a new map, with what is now known of counters and movement.
    fn rebuild_map(&mut self) {
        let ranking = self.inherited_ranking.carried_over();
        self.map = Map::new(ranking, self.movement.shifts(), self.history.len());
        for step in &self.history {
            self.map.add(step, &self.counters, &mut self.rng);
        }
        self.is_map_outdated = false;
    }

    /// Whether the latest step went where the plan expected. If not, the plan's destination is
    /// penalised.
    fn check_route(&mut self, is_alive: bool) -> bool {
        let Some(expected) = self.expected_states.pop_front() else { return is_alive };
        let is_on_route = is_alive && expected == self.map.current_state;
        if !is_on_route && let Some(destination) = self.destination.take() {
            self.map.ranking.choice_mut(destination).weight *= FAILED_ROUTE_PENALTY;
        }
        is_on_route
    }

    /// Finds the untried action with the highest value for its cost, and the route to its state.
    /// The route either starts from the current state or begins with a reset.
    fn best_destination(&mut self) -> Option<(ChoiceId, Vec<RouteStep>)> {
        let map = &mut self.map;
        let from_here = map.graph.routes_from(map.current_state);
        let from_start = map.graph.routes_from(map.graph.start);

        let mut best = None;
        let mut best_value_per_cost = 0.0;
        for needs_reset in [false, true] {
            let routes = if needs_reset { &from_start } else { &from_here };
            let actions_used = if needs_reset { 0 } else { map.life_length };
            for &(state, distance) in &routes.reachable {
                if map.has_action_limit && actions_used + distance > map.longest_life {
                    break;
                }
                let cost = (usize::from(needs_reset) + distance + 2) as f32;
                let value_to_beat = best_value_per_cost * cost;
                let found = map.ranking.best_choice(state, value_to_beat, self.predictor.as_ref());
                if let Some((choice, value)) = found {
                    best = Some((choice, needs_reset));
                    best_value_per_cost = value / cost;
                }
            }
        }

        let (destination, needs_reset) = best?;
        let route = if needs_reset {
            let mut route = vec![RouteStep { from: map.current_state, action: Action::Reset }];
            route.extend(from_start.route_to(destination.state));
            route
        } else {
            from_here.route_to(destination.state)
        };
        Some((destination, route))
    }

    fn plan_untried_action(&mut self) -> Option<PlannedActions> {
        let (destination, route) = self.best_destination()?;
        let states = route.iter().map(|step| step.from).chain([destination.state]);
        self.expected_states = states.skip(1).collect();
        self.destination = Some(destination);

        let choice = self.map.ranking.choice(destination);
        let reason = if !route.is_empty() {
            format!("Go back, and try {}.", choice.action)
        } else if let Some((target, _)) = self.map.ranking.strongest_target(choice) {
            format!("{} Try {}.", describe_bearing(target), choice.action)
        } else {
            format!("Try {}.", choice.action)
        };
        let actions = route.iter().map(|step| step.action).chain([choice.action]).collect();
        Some(PlannedActions::new(actions, reason))
    }
}

impl Player for Explorer {
    fn observe(&mut self, step: &Step) -> bool {
        let observation = &step.observation;
        let previous_frame = match self.history.last() {
            Some(last) if last.observation.levels_completed == observation.levels_completed => {
                last.observation.frame.clone()
            }
            _ => {
                self.start_level(observation);
                return false;
            }
        };

        let is_alive = observation.state == State::NotFinished;
        if is_alive && let Some(action) = step.action.filter(|action| *action != Action::Reset) {
            self.learn_counters_and_movement(&previous_frame, action, &observation.frame);
        }

        let without_animation = Observation { animation: Vec::new(), ..observation.clone() };
        self.history.push(Step { action: step.action, observation: without_animation });
        let example = self.map.add(step, &self.counters, &mut self.rng);
        if let (Some(predictor), Some(example)) = (&mut self.predictor, example) {
            predictor.learn(example);
        }

        self.check_route(is_alive)
    }

    fn plan(&mut self, observation: &Observation) -> PlannedActions {
        self.expected_states.clear();
        self.destination = None;
        if observation.state != State::NotFinished {
            return PlannedActions::new(vec![Action::Reset], "That lost the level.");
        }

        // A rebuild replays the whole history, so it waits until the history has grown by an
        // eighth.
        let steps_at_build = self.map.steps_at_build;
        if self.is_map_outdated && self.history.len() > steps_at_build + steps_at_build / 8 {
            self.rebuild_map();
        }

        match self.plan_untried_action() {
            Some(plan) if observation.allows(plan.actions[0]) => plan,
            _ => self.fallback.plan(observation),
        }
    }
}

/// Spells out the direction from the piece to a target. A small student model does not learn
/// directions from coordinates alone.
fn describe_bearing(target: Target) -> String {
    let describe_axis = |axis: &str, from: usize, to: usize, lower: &str, higher: &str| {
        let direction = match to.cmp(&from) {
            Ordering::Less => lower,
            Ordering::Equal => "level",
            Ordering::Greater => higher,
        };
        format!("{axis} {from} to {to} is {direction}.")
    };
    let x = describe_axis("x", target.piece_centre % SIDE, target.centre % SIDE, "left", "right");
    let y = describe_axis("y", target.piece_centre / SIDE, target.centre / SIDE, "up", "down");
    format!("Head for {}. {x} {y}", LETTERS[usize::from(target.colour)])
}
