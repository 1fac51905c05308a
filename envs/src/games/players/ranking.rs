//! How promising each untried action of a level is: how likely it is to change something, times
//! how little has been tried where the board looked like that.

use std::collections::{HashMap, HashSet};

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::games::players::candidates::{Candidate, Scene, Target, placed};
use crate::games::players::forecast::{Basis, Link};
use crate::games::players::movement::Shifts;
use crate::games::players::predictor::{Input, Predictor};
use crate::games::{Action, Frame, Object, PIXELS};

/// A feature with so many tries has about a third of its novelty left.
const FAMILIAR: f32 = 8.0;
/// What reaching a landmark adds to a value of 1.
const PULL: f32 = 4.0;
/// The least that is left of the value of an action that should lead to a known state.
const KNOWN: f32 = 0.03;
/// How much each try counts against a spot, so that one good button does not get every click.
const WEAR: f32 = 0.1;
/// Examples after which a prediction is made again.
const STALE: usize = 8;

/// An action in a state.
pub(crate) struct Choice {
    pub(crate) action: Action,
    pub(crate) is_tried: bool,
    pub(crate) has_lost: bool,
    /// What is known before it is tried, as a factor. It falls when a route to it fails.
    pub(crate) weight: f32,
    targets: Vec<Target>,
    spot: usize,
    /// A known state that it should lead to.
    pub(crate) expected: Option<Link>,
}

/// What is known of a [`Candidate::spot`].
struct Spot {
    rate: Rate,
    class: usize,
    input: Input,
    prediction: Option<(usize, f32)>,
}

#[derive(Clone, Copy, Default)]
struct Rate {
    gain: f32,
    tries: f32,
}

pub(crate) struct State {
    pub(crate) choices: Vec<Choice>,
    /// How it differs from the level's start: objects that are new or gone, with and without their places.
    features: Vec<usize>,
}

/// Numbers its keys in the order that they come.
struct Table<T> {
    ids: HashMap<u64, usize>,
    rows: Vec<T>,
}

#[derive(Default)]
pub(crate) struct Ranking {
    pub(crate) states: Vec<State>,
    spots: Table<Spot>,
    classes: Table<Rate>,
    /// How many actions have had an effect in states that have each.
    features: Table<f32>,
    /// How often forecasts of each basis have been wrong.
    errors: [Rate; 3],
    first_frame: Option<Frame>,
    at_start: Vec<u64>,
    /// How often the piece has got to each pixel's landmark, and failed to get onto each colour.
    visits: Vec<f32>,
    bumps: [f32; 16],
}

impl Rate {
    fn add(&mut self, gain: f32) {
        (self.gain, self.tries) = (self.gain + gain, self.tries + 1.0);
    }

    fn with_prior(self, prior: f32) -> f32 {
        (self.gain + prior) / (self.tries + 1.0)
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { ids: HashMap::new(), rows: Vec::new() }
    }
}

impl<T> Table<T> {
    fn id(&mut self, key: u64, new: impl FnOnce() -> T) -> usize {
        *self.ids.entry(key).or_insert_with(|| {
            self.rows.push(new());
            self.rows.len() - 1
        })
    }
}

impl Ranking {
    /// For the next level, with what each class of action does, held as if from two tries.
    pub(crate) fn carried_over(&self) -> Self {
        let fade = |rate: &Rate| {
            let share = 2.0 / rate.tries.max(2.0);
            Rate { gain: rate.gain * share, tries: rate.tries * share }
        };
        let rows = self.classes.rows.iter().map(fade).collect();
        let classes = Table { ids: self.classes.ids.clone(), rows };
        Self { classes, bumps: self.bumps.map(|count| count.min(2.0)), ..Self::default() }
    }

    /// Adds the next state of the graph. `actions` are the available ones, with one click for all.
    pub(crate) fn add(
        &mut self,
        (frame, objects): (&Frame, &[Object]),
        actions: &[Action],
        shifts: &Shifts,
        random: &mut ChaCha8Rng,
    ) {
        let present: Vec<u64> = objects.iter().flat_map(|each| [placed(each), each.kind]).collect();
        if self.states.is_empty() {
            self.visits = vec![0.0; PIXELS];
            (self.first_frame, self.at_start) = (Some(frame.clone()), present.clone());
        }
        let [now, then] = [&present, &self.at_start].map(HashSet::<_>::from_iter);
        let differences = now.symmetric_difference(&then).map(|key| **key).chain([0]);
        let features = differences.map(|key| self.features.id(key, || 0.0)).collect();

        let first = self.first_frame.as_ref().unwrap_or(frame);
        let candidates = Scene { frame, objects, shifts, first }.candidates(actions);
        let choices = candidates.into_iter().map(|each| self.choice(each, random)).collect();
        self.states.push(State { choices, features });
    }

    /// Takes what an action gained, from 0 to 1. Returns what the predictor would have been asked.
    pub(crate) fn learn(&mut self, state: usize, action: Action, gain: f32) -> Option<Input> {
        let State { choices, features } = &mut self.states[state];
        let choice =
            choices.iter_mut().find(|choice| choice.action == action && !choice.is_tried)?;
        choice.is_tried = true;
        for target in choice.targets.iter().filter(|target| target.distance < 1.0) {
            self.visits[target.centre] += 1.0;
            self.bumps[usize::from(target.colour)] += f32::from(gain == 0.0);
        }
        let spot = &mut self.spots.rows[choice.spot];
        spot.rate.add(gain);
        self.classes.rows[spot.class].add(gain);
        features.iter().for_each(|&id| self.features.rows[id] += gain.max(0.1));
        Some(spot.input)
    }

    /// The state's most promising choice and its value, if that is above `floor`.
    pub(crate) fn best(
        &mut self,
        state: usize,
        floor: f32,
        predictor: Option<&Predictor>,
    ) -> Option<(usize, f32)> {
        let State { choices, features } = &self.states[state];
        let fewest = features.iter().map(|&id| self.features.rows[id]).fold(f32::MAX, f32::min);
        let novelty = (1.0 + fewest / FAMILIAR).powf(-1.5);
        if novelty * (1.0 + PULL) <= floor {
            return None;
        }
        let mut best = None;
        for (place, choice) in choices.iter().enumerate().filter(|(_, choice)| !choice.is_tried) {
            let pull = self.target(choice).map_or(0.0, |(_, pull)| pull);
            let most = novelty
                * choice.weight
                * (1.0 + PULL * pull)
                * choice.expected.map_or(1.0, |link| self.doubt(link.basis));
            let floor = best.map_or(floor, |(_, value)| value);
            if most <= floor {
                continue;
            }
            let spot = &mut self.spots.rows[choice.spot];
            let class = self.classes.rows[spot.class];
            let prior =
                class.with_prior(predictor.map_or(0.5, |predictor| spot.predict(predictor)));
            let value = most * spot.rate.with_prior(prior) / (1.0 + WEAR * spot.rate.tries).sqrt();
            if value > floor {
                best = Some((place, value));
            }
        }
        best
    }

    /// How likely a forecast is to be wrong.
    pub(crate) fn doubt(&self, basis: Basis) -> f32 {
        self.errors[basis as usize].with_prior(0.1).max(KNOWN)
    }

    /// Takes the state that an action led to, before [`Ranking::learn`].
    pub(crate) fn check_forecast(&mut self, from: usize, action: Action, to: usize) {
        if let Some(link) = self.untried(from, action).and_then(|choice| choice.expected) {
            // One that does nothing was not worth a try either.
            self.errors[link.basis as usize].add(f32::from(link.to != to && from != to));
        }
    }

    pub(crate) fn untried(&mut self, state: usize, action: Action) -> Option<&mut Choice> {
        self.states[state].choices.iter_mut().find(|each| each.action == action && !each.is_tried)
    }

    /// The landmark that draws the piece most, and how much, from 0 to 1.
    pub(crate) fn target(&self, choice: &Choice) -> Option<(Target, f32)> {
        let pull = |target: &Target| {
            let visits = self.visits[target.centre];
            let bumps = self.bumps[usize::from(target.colour)];
            (*target, 1.0 / ((1.0 + target.distance) * (1.0 + visits) * (1.0 + bumps).powi(2)))
        };
        choice.targets.iter().map(pull).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn choice(&mut self, candidate: Candidate, random: &mut ChaCha8Rng) -> Choice {
        let Candidate { action, weight, targets, spot, class, input } = candidate;
        let (class, rate) = (self.classes.id(class, Rate::default), Rate::default());
        let spot = self.spots.id(spot, || Spot { rate, class, input, prediction: None });
        // Breaks ties.
        let weight = weight * random.random_range(0.98..1.0);
        Choice { action, is_tried: false, has_lost: false, weight, targets, spot, expected: None }
    }
}

impl Spot {
    fn predict(&mut self, predictor: &Predictor) -> f32 {
        let now = predictor.examples();
        self.prediction.take_if(|(made, _)| now >= *made + STALE || now < 4 * STALE);
        // No prediction rules an action out.
        self.prediction.get_or_insert_with(|| (now, predictor.predict(&self.input).max(0.02))).1
    }
}
