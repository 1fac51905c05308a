//! What the explorer knows of one level.

use rand_chacha::ChaCha8Rng;

use crate::games::players::counters::Counters;
use crate::games::players::forecast::Forecasts;
use crate::games::players::graph::Graph;
use crate::games::players::movement::Shifts;
use crate::games::players::predictor::Input;
use crate::games::players::ranking::Ranking;
use crate::games::{Action, State, Step, find_objects};

/// A level that is lost sooner has not run out of actions.
const SHORTEST_LIMIT: usize = 12;

/// All that follows from a level's history, once its counters and shifts are given.
#[derive(Default)]
pub(crate) struct Map {
    pub(crate) graph: Graph,
    pub(crate) ranking: Ranking,
    forecasts: Forecasts,
    pub(crate) shifts: Shifts,
    pub(crate) here: usize,
    /// The actions with an effect since the last reset, and the most that there have been.
    pub(crate) age: usize,
    pub(crate) longest_life: usize,
    /// An action that was safe before has lost the level, so no route should be longer than that.
    pub(crate) has_limit: bool,
    /// The length of the history when it was made.
    pub(crate) made_at: usize,
}

impl Map {
    pub(crate) fn new(ranking: Ranking, shifts: Shifts, made_at: usize) -> Self {
        Self { ranking, shifts, made_at, ..Self::default() }
    }

    /// Returns an example for the predictor, if the action was untried.
    pub(crate) fn add(
        &mut self,
        step: &Step,
        counters: &Counters,
        random: &mut ChaCha8Rng,
    ) -> Option<(Input, f32)> {
        let (from, seen) = (self.here, &step.observation);
        let action = step.action.filter(|action| *action != Action::Reset);
        if let Some(action) = action.filter(|_| seen.state == State::GameOver) {
            return self.lose(action);
        }
        let board = counters.hide(&seen.frame);
        let (to, is_new) = self.graph.state(&board);
        if is_new {
            let all = Action::KEYS.into_iter().chain([Action::click(0)]);
            let actions = Vec::from_iter(all.filter(|&action| seen.allows(action)));
            let objects = find_objects(&board, |at| counters.mask[at]);
            self.ranking.add((&board, &objects), &actions, &self.shifts, random);
            let choices = self.ranking.states[to].choices.iter().map(|choice| choice.action);
            let arrival = action.map(|action| (from, action));
            self.forecasts.add((board, objects), choices, arrival, &self.shifts);
        }
        self.here = to;
        let Some(action) = action else {
            (self.graph.start, self.age) = (to, 0);
            return None;
        };
        self.graph.connect(from, action, to);
        self.age += usize::from(to != from);
        self.longest_life = self.longest_life.max(self.age);
        self.ranking.check_forecast(from, action, to);
        if to != from {
            self.forecasts.learn(from, action, to);
        }
        let has_effect = f32::from(to != from);
        let gain = if is_new { 1.0 } else { has_effect / 2.0 };
        let input = self.ranking.learn(from, action, gain);
        self.take_forecasts();
        Some((input?, has_effect))
    }

    fn take_forecasts(&mut self) {
        for link in std::mem::take(&mut self.forecasts.links) {
            let is_trusted = self.ranking.doubt(link.basis) < 0.3;
            let choice = self.ranking.untried(link.from, link.action);
            if let Some(choice) = choice.filter(|choice| choice.expected.is_none()) {
                choice.expected = Some(link);
                if is_trusted {
                    self.graph.connect(link.from, link.action, link.to);
                }
            }
        }
    }

    /// Late in a life the level may just have run out of actions, so the last gets another try.
    fn lose(&mut self, action: Action) -> Option<(Input, f32)> {
        let mut choices = self.ranking.states[self.here].choices.iter_mut();
        let choice = choices.find(|choice| choice.action == action)?;
        if choice.is_tried {
            self.has_limit |= self.age >= SHORTEST_LIMIT;
            return None;
        }
        if self.age >= SHORTEST_LIMIT && !std::mem::replace(&mut choice.has_lost, true) {
            choice.weight *= 0.3;
            return None;
        }
        self.graph.connect(self.here, action, self.here);
        Some((self.ranking.learn(self.here, action, 0.0)?, 0.0))
    }
}
