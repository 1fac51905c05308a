//! Estimates how promising each untried action of a level is. An action's value is the product of:
//!
//! - the state's novelty, which is high if little has been tried where the board looked similar;
//! - the action's prior weight;
//! - a bonus for moving the piece towards a landmark;
//! - the chance that its forecast is wrong, if it is forecast to lead to a known state;
//! - its expected gain, estimated from the same action at the same spot, from its class of similar
//!   actions, and from the predictor.
//!
//! An action's gain is 1 if it finds a new state, 0.5 if it leads to another known state, and else
//! 0.

use std::collections::{HashMap, HashSet};

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::games::players::candidates::{Candidate, Scene, Target, placement_hash};
use crate::games::players::forecast::{Basis, Link};
use crate::games::players::movement::Shifts;
use crate::games::players::predictor::{Input, Predictor};
use crate::games::{Action, Frame, Object, PIXELS};

/// At this familiarity, a feature has about a third of its novelty left.
const FAMILIARITY_SCALE: f32 = 8.0;
/// The familiarity that an action adds even if it gains nothing.
const MIN_FAMILIARITY_PER_TRY: f32 = 0.1;
/// A feature that every state has, including the level's start.
const SHARED_FEATURE: u64 = 0;
/// How much reaching a landmark adds to a value of 1.
const LANDMARK_BONUS: f32 = 4.0;
const PRIOR_FORECAST_ERROR_RATE: f32 = 0.1;
/// An action that is forecast to lead to a known state keeps at least this share of its value.
const MIN_FORECAST_ERROR_RATE: f32 = 0.03;
/// How much each try counts against a spot, so that one good button does not get every click.
const REPEAT_PENALTY: f32 = 0.1;
/// The evidence that carries over to the next level counts as at most this many tries.
const MAX_CARRIED_TRIES: f32 = 2.0;
/// A cached prediction is renewed once the predictor has seen this many more examples.
const PREDICTION_LIFETIME: usize = 8;
/// Predictions are not reused until the predictor has seen this many examples.
const MIN_EXAMPLES_TO_CACHE: usize = 4 * PREDICTION_LIFETIME;
/// Predictions are raised to this probability, so that the predictor never rules an action out.
const MIN_PREDICTION: f32 = 0.02;

/// An action in one state.
pub(crate) struct Choice {
    pub(crate) action: Action,
    pub(crate) is_tried: bool,
    /// Whether the action has lost the level once, and has been given a second chance.
    pub(crate) has_lost: bool,
    /// A prior factor on the action's value. It is lowered when a route to this choice fails.
    pub(crate) weight: f32,
    targets: Vec<Target>,
    spot_id: usize,
    /// The known state to which the action is forecast to lead, if any.
    pub(crate) forecast: Option<Link>,
}

/// Identifies a [`Choice`].
#[derive(Clone, Copy)]
pub(crate) struct ChoiceId {
    pub(crate) state: usize,
    /// The index among that state's choices.
    index: usize,
}

/// What is known about one [`Candidate::spot`].
struct Spot {
    gain: RunningMean,
    class_id: usize,
    input: Input,
    prediction: Option<CachedPrediction>,
}

#[derive(Clone, Copy)]
struct CachedPrediction {
    probability: f32,
    /// How many examples the predictor had seen when it made the prediction.
    examples_seen: usize,
}

#[derive(Clone, Copy, Default)]
struct RunningMean {
    sum: f32,
    count: f32,
}

pub(crate) struct RankedState {
    pub(crate) choices: Vec<Choice>,
    /// The features by which the state differs from the level's start. Each kind of object that has
    /// appeared or vanished is a feature, and so is each object that has done so at one position.
    feature_ids: Vec<usize>,
}

/// Gives each key a row, and numbers the rows in the order in which their keys first appear.
struct Table<T> {
    ids: HashMap<u64, usize>,
    rows: Vec<T>,
}

#[derive(Default)]
pub(crate) struct Ranking {
    /// Indexed by the states' numbers in the graph.
    pub(crate) states: Vec<RankedState>,
    spots: Table<Spot>,
    /// The mean gain of each [`Candidate::class`].
    class_gains: Table<RunningMean>,
    /// For each feature, roughly how many actions have had an effect in states with that feature.
    familiarity: Table<f32>,
    /// How often forecasts have been wrong, indexed by their [`Basis`].
    forecast_errors: [RunningMean; 3],
    first_frame: Option<Frame>,
    /// The [`object_keys`] of the level's first frame.
    first_object_keys: HashSet<u64>,
    /// For each pixel, how often the piece has reached a landmark that is centred there.
    landmark_visits: Vec<f32>,
    /// For each colour, how often the piece has failed to move onto a landmark of that colour.
    landmark_bumps: [f32; 16],
}

impl RunningMean {
    fn add(&mut self, value: f32) {
        self.sum += value;
        self.count += 1.0;
    }

    /// The mean, with `prior` counted as one more observation.
    fn with_prior(self, prior: f32) -> f32 {
        (self.sum + prior) / (self.count + 1.0)
    }

    /// The same mean, resting on at most `max_count` observations.
    fn capped(self, max_count: f32) -> Self {
        let share = max_count / self.count.max(max_count);
        Self { sum: self.sum * share, count: self.count * share }
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { ids: HashMap::new(), rows: Vec::new() }
    }
}

impl<T> Table<T> {
    fn find_or_add(&mut self, key: u64, new_row: impl FnOnce() -> T) -> usize {
        *self.ids.entry(key).or_insert_with(|| {
            self.rows.push(new_row());
            self.rows.len() - 1
        })
    }
}

impl Ranking {
    /// A ranking for the next level. It keeps, as weak evidence, what each class of action does and
    /// which colours block the piece.
    pub(crate) fn carried_over(&self) -> Self {
        let class_gains = Table {
            ids: self.class_gains.ids.clone(),
            rows: self.class_gains.rows.iter().map(|gain| gain.capped(MAX_CARRIED_TRIES)).collect(),
        };
        let landmark_bumps = self.landmark_bumps.map(|count| count.min(MAX_CARRIED_TRIES));
        Self { class_gains, landmark_bumps, ..Self::default() }
    }

    /// Adds the graph's next state. A single click in `available` stands for all clicks.
    pub(crate) fn add_state(
        &mut self,
        frame: &Frame,
        objects: &[Object],
        available: &[Action],
        shifts: &Shifts,
        rng: &mut ChaCha8Rng,
    ) {
        let keys = object_keys(objects);
        if self.states.is_empty() {
            self.landmark_visits = vec![0.0; PIXELS];
            self.first_frame = Some(frame.clone());
            self.first_object_keys = keys.clone();
        }
        let features =
            keys.symmetric_difference(&self.first_object_keys).copied().chain([SHARED_FEATURE]);
        let feature_ids = features.map(|key| self.familiarity.find_or_add(key, || 0.0)).collect();

        let first_frame = self.first_frame.as_ref().unwrap_or(frame);
        let candidates = Scene { frame, objects, shifts, first_frame }.candidates(available);
        let choices =
            candidates.into_iter().map(|candidate| self.new_choice(candidate, rng)).collect();
        self.states.push(RankedState { choices, feature_ids });
    }

    fn new_choice(&mut self, candidate: Candidate, rng: &mut ChaCha8Rng) -> Choice {
        let class_id = self.class_gains.find_or_add(candidate.class, RunningMean::default);
        let spot_id = self.spots.find_or_add(candidate.spot, || Spot {
            gain: RunningMean::default(),
            class_id,
            input: candidate.input,
            prediction: None,
        });
        let tie_breaker: f32 = rng.random_range(0.98..1.0);
        Choice {
            action: candidate.action,
            is_tried: false,
            has_lost: false,
            weight: candidate.weight * tie_breaker,
            targets: candidate.targets,
            spot_id,
            forecast: None,
        }
    }

    /// Records the gain, from 0 to 1, of an action's first try in a state. Returns the predictor's
    /// input for the action, or `None` if the action was not an untried choice.
    pub(crate) fn record_try(&mut self, state: usize, action: Action, gain: f32) -> Option<Input> {
        let RankedState { choices, feature_ids } = &mut self.states[state];
        let choice =
            choices.iter_mut().find(|choice| choice.action == action && !choice.is_tried)?;
        choice.is_tried = true;

        for target in choice.targets.iter().filter(|target| target.distance < 1.0) {
            self.landmark_visits[target.centre] += 1.0;
            if gain == 0.0 {
                self.landmark_bumps[usize::from(target.colour)] += 1.0;
            }
        }
        for &id in feature_ids.iter() {
            self.familiarity.rows[id] += gain.max(MIN_FAMILIARITY_PER_TRY);
        }

        let spot = &mut self.spots.rows[choice.spot_id];
        spot.gain.add(gain);
        self.class_gains.rows[spot.class_id].add(gain);
        Some(spot.input)
    }

    /// The state's most promising untried choice and its value, if that value exceeds
    /// `value_to_beat`.
    pub(crate) fn best_choice(
        &mut self,
        state: usize,
        mut value_to_beat: f32,
        predictor: Option<&Predictor>,
    ) -> Option<(ChoiceId, f32)> {
        let novelty = self.novelty(state);
        if novelty * (1.0 + LANDMARK_BONUS) <= value_to_beat {
            return None;
        }

        let mut best = None;
        for (index, choice) in self.states[state].choices.iter().enumerate() {
            if choice.is_tried {
                continue;
            }
            let pull = self.strongest_target(choice).map_or(0.0, |(_, pull)| pull);
            let forecast_factor =
                choice.forecast.map_or(1.0, |link| self.forecast_error_rate(link.basis));
            // The remaining factors are at most 1, so this bound can save a call of the predictor.
            let upper_bound =
                novelty * choice.weight * (1.0 + LANDMARK_BONUS * pull) * forecast_factor;
            if upper_bound <= value_to_beat {
                continue;
            }

            // The prediction is the prior for the class, whose estimate is the prior for the spot.
            let spot = &mut self.spots.rows[choice.spot_id];
            let prediction = predictor.map_or(0.5, |predictor| spot.predict(predictor));
            let class_gain = self.class_gains.rows[spot.class_id].with_prior(prediction);
            let expected_gain = spot.gain.with_prior(class_gain);
            let value =
                upper_bound * expected_gain / (1.0 + REPEAT_PENALTY * spot.gain.count).sqrt();
            if value > value_to_beat {
                best = Some((ChoiceId { state, index }, value));
                value_to_beat = value;
            }
        }
        best
    }

    /// A state is as novel as its least familiar feature, on a scale from 0 to 1.
    fn novelty(&self, state: usize) -> f32 {
        let familiarities =
            self.states[state].feature_ids.iter().map(|&id| self.familiarity.rows[id]);
        let lowest = familiarities.fold(f32::MAX, f32::min);
        (1.0 + lowest / FAMILIARITY_SCALE).powf(-1.5)
    }

    /// How likely a forecast with this basis is to be wrong.
    pub(crate) fn forecast_error_rate(&self, basis: Basis) -> f32 {
        let errors = self.forecast_errors[basis as usize];
        errors.with_prior(PRIOR_FORECAST_ERROR_RATE).max(MIN_FORECAST_ERROR_RATE)
    }

    /// Compares an untried action's forecast with the state that it led to. This must be called
    /// before [`Ranking::record_try`], which marks the action as tried.
    pub(crate) fn check_forecast(&mut self, from: usize, action: Action, to: usize) {
        if let Some(link) = self.untried_choice(from, action).and_then(|choice| choice.forecast) {
            // An action that does nothing was not worth trying either, so its forecast did no harm.
            let was_wrong = link.to != to && from != to;
            self.forecast_errors[link.basis as usize].add(f32::from(was_wrong));
        }
    }

    pub(crate) fn choice(&self, id: ChoiceId) -> &Choice {
        &self.states[id.state].choices[id.index]
    }

    pub(crate) fn choice_mut(&mut self, id: ChoiceId) -> &mut Choice {
        &mut self.states[id.state].choices[id.index]
    }

    pub(crate) fn untried_choice(&mut self, state: usize, action: Action) -> Option<&mut Choice> {
        let choices = &mut self.states[state].choices;
        choices.iter_mut().find(|choice| choice.action == action && !choice.is_tried)
    }

    /// The landmark that attracts the piece most, and its pull from 0 to 1. The pull falls with the
    /// distance, with earlier visits, and with failed moves onto the landmark's colour.
    pub(crate) fn strongest_target(&self, choice: &Choice) -> Option<(Target, f32)> {
        let with_pull = |target: &Target| {
            let visits = self.landmark_visits[target.centre];
            let bumps = self.landmark_bumps[usize::from(target.colour)];
            let pull = 1.0 / ((1.0 + target.distance) * (1.0 + visits) * (1.0 + bumps).powi(2));
            (*target, pull)
        };
        choice.targets.iter().map(with_pull).max_by(|(_, a), (_, b)| a.total_cmp(b))
    }
}

/// Two keys for each object: one with its position, and one without.
fn object_keys(objects: &[Object]) -> HashSet<u64> {
    objects.iter().flat_map(|object| [placement_hash(object), object.kind]).collect()
}

impl Spot {
    /// The probability that the action has an effect, from the cache if that is recent enough.
    fn predict(&mut self, predictor: &Predictor) -> f32 {
        let examples_seen = predictor.examples_seen();
        if let Some(cached) = self.prediction
            && examples_seen >= MIN_EXAMPLES_TO_CACHE
            && examples_seen < cached.examples_seen + PREDICTION_LIFETIME
        {
            return cached.probability;
        }
        let probability = predictor.predict(&self.input).max(MIN_PREDICTION);
        self.prediction = Some(CachedPrediction { probability, examples_seen });
        probability
    }
}
