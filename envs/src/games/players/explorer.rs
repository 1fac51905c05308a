//! Explores a level as a graph of states. It goes to the untried action that promises most for the
//! actions that it takes to get there.

use std::collections::VecDeque;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::games::players::candidates::Target;
use crate::games::players::counters::Counters;
use crate::games::players::map::Map;
use crate::games::players::movement::Movement;
use crate::games::players::player::{Plan, Player};
use crate::games::players::predictor::Predictor;
use crate::games::players::random::RandomPlayer;
use crate::games::players::ranking::Ranking;
use crate::games::{Action, Frame, LETTERS, Observation, SIDE, State, Step, find_objects};

pub(crate) struct Explorer {
    counters: Counters,
    movement: Movement,
    predictor: Option<Predictor>,
    random: ChaCha8Rng,
    fallback: RandomPlayer,
    /// This level's steps.
    history: Vec<Step>,
    /// What earlier levels have shown.
    inherited: Ranking,
    map: Map,
    /// The map was made with other counters or shifts than are known now.
    is_outdated: bool,
    /// The states that the plan passes, and the state and the choice that it ends with.
    route: VecDeque<usize>,
    goal: Option<(usize, usize)>,
}

impl Explorer {
    pub(crate) fn new(seed: u64, has_predictor: bool) -> Self {
        Self {
            counters: Counters::new(),
            movement: Movement::default(),
            predictor: has_predictor.then(|| Predictor::new(seed)),
            random: ChaCha8Rng::seed_from_u64(seed),
            fallback: RandomPlayer::new(seed),
            history: Vec::new(),
            inherited: Ranking::default(),
            map: Map::default(),
            is_outdated: false,
            route: VecDeque::new(),
            goal: None,
        }
    }

    /// The frame without its counters.
    pub(crate) fn board(&self, frame: &Frame) -> Frame {
        self.counters.hide(frame)
    }

    fn learn_rules(&mut self, before: &Frame, action: Action, after: &Frame) {
        self.is_outdated |= self.counters.learn(before, action, after);
        if !matches!(action, Action::Click { .. }) {
            let [old, new] =
                [before, after].map(|each| find_objects(each, |at| self.counters.mask[at]));
            self.movement.learn(&old, action, &new);
            self.is_outdated |= self.movement.shifts() != self.map.shifts;
        }
    }

    fn remake_map(&mut self) {
        let (ranking, shifts) = (self.inherited.carried_over(), self.movement.shifts());
        self.map = Map::new(ranking, shifts, self.history.len());
        for step in &self.history {
            self.map.add(step, &self.counters, &mut self.random);
        }
        self.is_outdated = false;
    }

    /// From here, or after a reset, whichever promises more.
    fn choose(&mut self) -> Option<Plan> {
        let Map { graph, ranking, here, age, longest_life, has_limit, .. } = &mut self.map;
        let (mut best, mut most) = (None, 0.0);
        let ways = [(graph.routes(*here), *age, 0), (graph.routes(graph.start), 0, 1)];
        for (routes, age, resets) in &ways {
            let is_in_time = |distance| !*has_limit || age + distance <= *longest_life;
            for &(state, distance) in routes.reached.iter().take_while(|(_, d)| is_in_time(*d)) {
                let cost = (resets + distance + 2) as f32;
                if let Some((choice, value)) =
                    ranking.best(state, most * cost, self.predictor.as_ref())
                {
                    (best, most) = (Some((routes, *resets, state, choice)), value / cost);
                }
            }
        }
        let (routes, resets, state, place) = best?;
        let route = [vec![(*here, Action::Reset); resets], routes.to(state)].concat();
        self.route = route.iter().map(|(from, _)| *from).chain([state]).skip(1).collect();
        self.goal = Some((state, place));

        let choice = &ranking.states[state].choices[place];
        let way = if route.is_empty() { "Try" } else { "Go back, and try" };
        let target = ranking.target(choice).filter(|_| route.is_empty());
        let aim = target.map_or(String::new(), |(target, _)| bearing(target));
        let actions = route.iter().map(|(_, action)| *action).chain([choice.action]).collect();
        Some(Plan::new(actions, format!("{aim}{way} {}.", choice.action)))
    }
}

impl Player for Explorer {
    fn observe(&mut self, step: &Step) -> bool {
        let seen = &step.observation;
        let before = self.history.last().map(|last| last.observation.clone());
        let Some(before) = before.filter(|before| before.levels_completed == seen.levels_completed)
        else {
            self.inherited = self.map.ranking.carried_over();
            self.history = vec![Step { action: None, observation: seen.clone() }];
            self.goal = None;
            self.remake_map();
            return false;
        };
        let is_alive = seen.state == State::NotFinished;
        if let Some(action) = step.action.filter(|action| *action != Action::Reset && is_alive) {
            self.learn_rules(&before.frame, action, &seen.frame);
        }
        let observation = Observation { animation: Vec::new(), ..seen.clone() };
        self.history.push(Step { action: step.action, observation });
        let example = self.map.add(step, &self.counters, &mut self.random);
        if let Some((predictor, (input, target))) = self.predictor.as_mut().zip(example) {
            predictor.learn(input, target);
        }
        let Some(expected) = self.route.pop_front() else { return is_alive };
        let is_on_route = is_alive && expected == self.map.here;
        if let Some((state, choice)) = self.goal.take_if(|_| !is_on_route) {
            self.map.ranking.states[state].choices[choice].weight *= 0.5;
        }
        is_on_route
    }

    fn plan(&mut self, seen: &Observation) -> Plan {
        (self.route, self.goal) = Default::default();
        if seen.state != State::NotFinished {
            return Plan::new(vec![Action::Reset], "That lost the level.");
        }
        // Making it again takes as long as the history is, so that is done ever less often.
        if self.is_outdated && self.history.len() > self.map.made_at + self.map.made_at / 8 {
            self.remake_map();
        }
        let plan = self.choose().filter(|plan| seen.allows(plan.actions[0]));
        plan.unwrap_or_else(|| self.fallback.plan(seen))
    }
}

/// Where a target lies, worked out in words. A small student learns no direction from places alone.
fn bearing(Target { colour, centre, piece, .. }: Target) -> String {
    let axis = |name: &str, from: usize, to: usize, words: [&str; 3]| {
        format!("{name} {from} to {to} is {}.", words[(to.cmp(&from) as isize + 1) as usize])
    };
    let x = axis("x", piece % SIDE, centre % SIDE, ["left", "level", "right"]);
    let y = axis("y", piece / SIDE, centre / SIDE, ["up", "level", "down"]);
    format!("Head for {}. {x} {y} ", LETTERS[usize::from(colour)])
}
