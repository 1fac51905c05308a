//! Chooses between the cluster solver and the graph explorer, based on which actions a game offers
//! and what they do.

use crate::games::players::clusters::ClusterSolver;
use crate::games::players::explorer::Explorer;
use crate::games::players::player::{PlannedActions, Player};
use crate::games::{Action, Observation, State, Step};

/// The built-in player. In a game where only clicks have an effect, the cluster solver gets the
/// first try at each level. The explorer observes every step, and plays whenever the solver does
/// not.
pub struct Router {
    explorer: Explorer,
    /// The solver for the current level, once it has been started.
    solver: Option<ClusterSolver>,
    /// Whether the solver has given up. It may try the next level only if it could model this
    /// level.
    solver_gave_up: bool,
    tried_keys: Vec<Action>,
    /// Whether any key has changed the board.
    keys_have_effect: bool,
    last_observation: Option<Observation>,
}

impl Router {
    pub fn new(seed: u64, has_predictor: bool) -> Self {
        Self {
            explorer: Explorer::new(seed, has_predictor),
            solver: None,
            solver_gave_up: false,
            tried_keys: Vec::new(),
            keys_have_effect: false,
            last_observation: None,
        }
    }

    /// Tries each key once, and then asks the cluster solver. `None` means that the explorer should
    /// play.
    fn plan_for_click_game(&mut self, observation: &Observation) -> Option<PlannedActions> {
        if self.keys_have_effect || self.solver_gave_up || !observation.allows(Action::click(0)) {
            return None;
        }

        let untried_key = Action::KEYS.into_iter().find(|&key| {
            key != Action::Undo && !self.tried_keys.contains(&key) && observation.allows(key)
        });
        if let Some(key) = untried_key {
            return Some(PlannedActions::new(vec![key], "See whether the keys do anything."));
        }

        let solver = self.solver.get_or_insert_with(|| ClusterSolver::new(&observation.frame));
        let plan = solver.plan(&observation.frame);
        self.solver_gave_up = plan.is_none();
        plan
    }
}

impl Player for Router {
    fn observe(&mut self, step: &Step) -> bool {
        let plan_holds = self.explorer.observe(step);
        let observation = &step.observation;
        let Some(previous) = self.last_observation.replace(observation.clone()) else {
            return plan_holds;
        };

        let key = step.action.filter(|action| Action::KEYS.contains(action));
        if let Some(key) = key
            && !self.keys_have_effect
        {
            self.tried_keys.push(key);
            let board_before = self.explorer.without_counters(&previous.frame);
            let board_after = self.explorer.without_counters(&observation.frame);
            self.keys_have_effect = board_before != board_after;
        }

        if observation.state == State::GameOver
            && let Some(solver) = &mut self.solver
        {
            solver.note_lost_level();
        }
        if previous.levels_completed != observation.levels_completed {
            let old_solver = self.solver.take();
            if old_solver.is_some_and(|solver| solver.has_model()) {
                self.solver_gave_up = false;
            }
        }
        plan_holds
    }

    fn plan(&mut self, observation: &Observation) -> PlannedActions {
        self.plan_for_click_game(observation).unwrap_or_else(|| self.explorer.plan(observation))
    }
}
