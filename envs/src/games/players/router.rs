//! Picks a player from the available actions and from what they do.

use crate::games::players::clusters::ClusterSolver;
use crate::games::players::explorer::Explorer;
use crate::games::players::player::{Plan, Player};
use crate::games::{Action, Observation, State, Step};

/// Where only clicks do anything, the cluster solver has the first try at each level. The explorer
/// sees every step, and plays whenever the solver does not.
pub struct Router {
    explorer: Explorer,
    solver: Option<ClusterSolver>,
    /// The solver has given this level up. It gets the next only if it had a model of this one.
    has_failed: bool,
    tried_keys: Vec<Action>,
    keys_work: bool,
    last: Option<Observation>,
}

impl Router {
    pub fn new(seed: u64, has_predictor: bool) -> Self {
        let explorer = Explorer::new(seed, has_predictor);
        let (solver, has_failed, tried_keys, keys_work, last) = Default::default();
        Self { explorer, solver, has_failed, tried_keys, keys_work, last }
    }

    fn plan_clicks(&mut self, seen: &Observation) -> Option<Plan> {
        if self.keys_work || self.has_failed || !seen.allows(Action::click(0)) {
            return None;
        }
        let is_untried = |key: &Action| *key != Action::Undo && !self.tried_keys.contains(key);
        if let Some(key) = Action::KEYS.into_iter().filter(is_untried).find(|&key| seen.allows(key))
        {
            return Some(Plan::new(vec![key], "See whether the keys do anything."));
        }
        let solver = self.solver.get_or_insert_with(|| ClusterSolver::new(&seen.frame));
        let plan = solver.plan(&seen.frame);
        self.has_failed = plan.is_none();
        plan
    }
}

impl Player for Router {
    fn observe(&mut self, step: &Step) -> bool {
        let (seen, holds) = (&step.observation, self.explorer.observe(step));
        let Some(before) = self.last.replace(seen.clone()) else { return holds };
        if let Some(key) = step.action.filter(|key| Action::KEYS.contains(key) && !self.keys_work) {
            self.tried_keys.push(key);
            self.keys_work = self.explorer.board(&before.frame) != self.explorer.board(&seen.frame);
        }
        if seen.state == State::GameOver {
            self.solver.iter_mut().for_each(ClusterSolver::lose);
        }
        if let Some(solver) =
            self.solver.take_if(|_| before.levels_completed != seen.levels_completed)
        {
            self.has_failed &= !solver.has_model();
        }
        holds
    }

    fn plan(&mut self, seen: &Observation) -> Plan {
        self.plan_clicks(seen).unwrap_or_else(|| self.explorer.plan(seen))
    }
}
