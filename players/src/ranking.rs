//! How promising each untried action of a level is: how likely it is to change something, times
//! how little has been tried where the board looked like that.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use arc_games::{Action, Frame, Object, PIXELS, SIDE, landmarks};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::forecast::{Basis, Link};
use crate::movement::Shifts;
use crate::predictor::{Input, Predictor};

/// A larger object may do different things at different places, so it is clicked on a lattice.
const LARGEST_BUTTON: usize = PIXELS / 16;
const LATTICE: usize = 8;
const MOST_TARGETS: usize = 8;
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
    /// The nearest landmarks to where it takes the piece.
    targets: Vec<Target>,
    spot: usize,
    /// A known state that it should lead to.
    pub(crate) expected: Option<Link>,
}

#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) colour: u8,
    pub(crate) centre: usize,
    /// The piece's centre before its move.
    pub(crate) piece: usize,
    /// After that move, in moves.
    distance: f32,
}

/// The same action at the same place, in any state: a click on an object there, or a key while the
/// pieces that it moves are there.
struct Spot {
    rate: Rate,
    /// Of clicks on objects of the same kind, or of keys with the same colours ahead, anywhere.
    class: usize,
    input: Input,
    prediction: Option<(usize, f32)>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Rate {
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

impl Choice {
    fn new(action: Action, weight: f32, spot: usize) -> Self {
        let (is_tried, has_lost, targets, expected) = Default::default();
        Self { action, is_tried, has_lost, weight, targets, spot, expected }
    }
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

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn placed(object: &Object, (right, down): (i32, i32)) -> u64 {
    hash((object.kind, object.x as i32 + right, object.y as i32 + down))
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
        let present: Vec<u64> =
            objects.iter().flat_map(|each| [placed(each, (0, 0)), each.kind]).collect();
        if self.states.is_empty() {
            self.visits = vec![0.0; PIXELS];
            (self.first_frame, self.at_start) = (Some(frame.clone()), present.clone());
        }
        let [now, then] = [&present, &self.at_start].map(HashSet::<_>::from_iter);
        let differences = now.symmetric_difference(&then).map(|key| **key).chain([0]);
        let features = differences.map(|key| self.features.id(key, || 0.0)).collect();

        let mut choices = Vec::new();
        for &action in actions {
            match action {
                Action::Click { .. } => self.add_clicks(frame, objects, &mut choices),
                key => choices.push(self.key(key, (frame, objects), shifts)),
            }
        }
        // Breaks ties.
        choices.iter_mut().for_each(|choice| choice.weight *= random.random_range(0.98..1.0));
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

    fn add_clicks(&mut self, frame: &Frame, objects: &[Object], choices: &mut Vec<Choice>) {
        for object in objects {
            let is_large = object.pixels.len() > LARGEST_BUTTON;
            let is_on_lattice =
                |at: &usize| [at % SIDE, at / SIDE].iter().all(|n| n % LATTICE == LATTICE / 2);
            let lattice = object.pixels.iter().copied().filter(|at| is_large && is_on_lattice(at));
            let mut places: Vec<usize> = lattice.collect();
            if places.is_empty() {
                places.push(object.centre());
            }
            // A large object's shape changes with all that lies on it.
            let kind = if is_large { object.colour.into() } else { object.kind };
            let stride = (object.width.max(object.height) / 2).clamp(1, 4);
            for at in places {
                let action = Action::click(at);
                let input = || Input::new(frame, at, stride, action);
                let spot = self.spot(hash((kind, at)), kind, input);
                let weight = if is_large { 0.5 } else { 1.0 };
                choices.push(Choice::new(action, weight, spot));
            }
        }
    }

    fn key(
        &mut self,
        action: Action,
        (frame, objects): (&Frame, &[Object]),
        shifts: &Shifts,
    ) -> Choice {
        let shift_by = |object: &Object, key| shifts.get(&(object.kind, key)).copied();
        let is_piece =
            |object: &&Object| Action::KEYS.iter().any(|&key| shift_by(object, key).is_some());
        let pieces: Vec<&Object> = objects.iter().filter(is_piece).collect();
        let piece = pieces.iter().max_by_key(|piece| piece.pixels.len());
        let shift = piece.and_then(|piece| shift_by(piece, action));
        let places = Vec::from_iter(pieces.iter().map(|piece| placed(piece, (0, 0))));
        let place = if pieces.is_empty() { hash(frame) } else { hash(places) };
        let (centre, stride) = match (piece, shift) {
            (Some(piece), Some((x, y))) => (piece.centre(), x.abs().max(y.abs()) as usize),
            (Some(piece), None) => (piece.centre(), piece.width.max(piece.height)),
            (None, _) => (PIXELS / 2 + SIDE / 2, SIDE / 8),
        };
        let class = match (piece, shift, &self.first_frame) {
            (Some(piece), Some(shift), _) => hash(colours_under(frame, piece, shift)),
            // What the piece hides now was to be seen at the start.
            (Some(piece), None, Some(first)) => hash((action, colours_under(first, piece, (0, 0)))),
            _ => hash(action),
        };
        let spot = self.spot(hash((action, place, class)), class, || {
            Input::new(frame, centre, stride, action)
        });
        // An undo seldom leads anywhere new.
        let weight = if action == Action::Undo { 0.02 } else { 1.0 };
        let mut choice = Choice::new(action, weight, spot);
        if let Some((right, down)) = shift {
            let (x, y) = ((centre % SIDE) as i32 + right, (centre / SIDE) as i32 + down);
            let distance =
                |to: usize| x.abs_diff((to % SIDE) as i32) + y.abs_diff((to / SIDE) as i32);
            let others = landmarks(objects).filter(|each| !is_piece(each));
            let target = |each: &Object| Target {
                colour: each.colour,
                centre: each.centre(),
                piece: centre,
                distance: distance(each.centre()) as f32 / stride as f32,
            };
            choice.targets = others.map(target).collect();
            choice.targets.sort_by(|a, b| a.distance.total_cmp(&b.distance));
            choice.targets.truncate(MOST_TARGETS);
            if !(0..SIDE as i32).contains(&x) || !(0..SIDE as i32).contains(&y) {
                choice.weight *= 0.05;
            }
        }
        choice
    }

    fn spot(&mut self, key: u64, class: u64, input: impl FnOnce() -> Input) -> usize {
        let class = self.classes.id(class, Rate::default);
        self.spots.id(key, || Spot {
            rate: Rate::default(),
            class,
            input: input(),
            prediction: None,
        })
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

/// Those that a piece would cover after a shift, with a bit for each.
fn colours_under(frame: &Frame, piece: &Object, (right, down): (i32, i32)) -> u32 {
    let moved = |at: usize, by: i32| at.checked_add_signed(by as isize).filter(|at| *at < SIDE);
    let colour = |&at: &usize| Some(frame.at(moved(at % SIDE, right)?, moved(at / SIDE, down)?));
    let colours = piece.pixels.iter().map(|at| colour(at).unwrap_or(16));
    colours.filter(|colour| *colour != piece.colour).fold(0, |set, colour| set | 1 << colour)
}
