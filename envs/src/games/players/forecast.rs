//! Forecasts which untried actions lead to states that are already known. Such actions are hardly
//! worth trying, and can serve as shortcuts in routes.
//!
//! A forecast names its resulting state by a hash, either of all pixels or of the small objects'
//! positions. If no known state has that hash, the forecast waits until such a state is found.

use std::collections::{HashMap, HashSet};

use crate::games::players::graph::RouteStep;
use crate::games::players::movement::{Shift, Shifts, direction_of, opposite_arrow};
use crate::games::{Action, Frame, Object, PIXELS, moves};

/// Larger objects are left out of a state's layout.
const MAX_SMALL_OBJECT_AREA: usize = PIXELS / 16;

/// The evidence on which a forecast rests.
#[derive(Clone, Copy)]
pub(crate) enum Basis {
    /// In another state, the action changed these same pixels.
    Repeat,
    /// The opposite arrow has made the opposite change.
    Reverse,
    /// The pieces will move as they have moved before.
    Shift,
}

/// A forecast that an action leads from one known state to another.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) from: usize,
    pub(crate) action: Action,
    pub(crate) to: usize,
    pub(crate) basis: Basis,
}

/// A forecast without its resulting state.
#[derive(Clone, Copy)]
struct Forecast {
    from: usize,
    action: Action,
    basis: Basis,
}

/// A change of pixels that an action is expected to make wherever it can.
struct Change {
    /// The index of each changed pixel, with its colour before the change.
    old_pixels: Vec<(usize, u8)>,
    /// The XOR of the frame's hashes before and after the change.
    hash_difference: u64,
    basis: Basis,
}

struct KnownState {
    frame: Frame,
    frame_hash: u64,
    small_objects: Vec<Object>,
}

#[derive(Default)]
pub(crate) struct Forecasts {
    /// Indexed by the states' numbers in the graph.
    states: Vec<KnownState>,
    changes: HashMap<Action, Vec<Change>>,
    /// Identifies each entry of `changes`, so that none is stored twice.
    change_ids: HashSet<(Action, u64)>,
    /// Each state appears under both its frame's hash and its layout's hash.
    state_by_hash: HashMap<u64, usize>,
    /// The forecasts whose resulting state has not been seen yet, by that state's hash.
    waiting: HashMap<u64, Vec<Forecast>>,
    new_links: Vec<Link>,
}

impl Forecasts {
    /// Adds the graph's next state, and forecasts each of its `actions`. `arrival` is the step that
    /// led to the state.
    pub(crate) fn add_state(
        &mut self,
        frame: Frame,
        mut objects: Vec<Object>,
        actions: impl Iterator<Item = Action>,
        arrival: Option<RouteStep>,
        shifts: &Shifts,
    ) {
        objects.retain(|object| object.pixels.len() <= MAX_SMALL_OBJECT_AREA);
        let state = self.states.len();
        let frame_hash = frame_hash(&frame);
        self.register(state, frame_hash);
        self.register(state, layout_hash(&objects, |_| None));

        let last_moves = match arrival {
            Some(step) => moves(&self.states[step.from].small_objects, &objects),
            None => Vec::new(),
        };
        // Each forecast, with the hash of the state that it expects.
        let mut forecasts = Vec::new();
        for action in actions {
            for change in self.changes.get(&action).into_iter().flatten() {
                if change.applies_to(&frame) {
                    let forecast = Forecast { from: state, action, basis: change.basis };
                    forecasts.push((forecast, frame_hash ^ change.hash_difference));
                }
            }

            let usual_shift = |object: &Object| shifts.get(&(object.kind, action)).copied();
            let shift_from_last_move = |object: &Object| {
                let (from, to) =
                    last_moves.iter().find(|(_, to)| to.pixels[0] == object.pixels[0])?;
                extrapolate_shift(Shift::between(from, to), arrival?.action, action)
            };
            let layouts = [
                shifted_layout_hash(&objects, usual_shift),
                shifted_layout_hash(&objects, shift_from_last_move),
            ];
            for hash in layouts.into_iter().flatten() {
                forecasts.push((Forecast { from: state, action, basis: Basis::Shift }, hash));
            }
        }

        for (forecast, hash) in forecasts {
            self.link_or_wait(forecast, hash);
        }
        self.states.push(KnownState { frame, frame_hash, small_objects: objects });
    }

    /// Learns from a step between two different states.
    pub(crate) fn learn(&mut self, from: usize, action: Action, to: usize) {
        self.add_change(Link { from, action, to, basis: Basis::Repeat });
        if let Some(opposite) = opposite_arrow(action) {
            self.add_change(Link { from: to, action: opposite, to: from, basis: Basis::Reverse });
        }
    }

    /// Returns the links that have been found since the previous call.
    pub(crate) fn take_new_links(&mut self) -> Vec<Link> {
        std::mem::take(&mut self.new_links)
    }

    /// Files a state under a hash, and completes the forecasts that were waiting for that hash.
    fn register(&mut self, state: usize, hash: u64) {
        self.state_by_hash.insert(hash, state);
        for forecast in self.waiting.remove(&hash).into_iter().flatten() {
            self.new_links.push(forecast.leading_to(state));
        }
    }

    /// Stores the change of pixels along `link`, and forecasts the same change in every known state
    /// to which it applies.
    fn add_change(&mut self, link: Link) {
        let Link { from, action, to, basis } = link;
        let old = &self.states[from];
        let new = &self.states[to];
        let hash_difference = old.frame_hash ^ new.frame_hash;
        let pixels = old.frame.pixels().iter().copied().enumerate();
        let old_pixels: Vec<(usize, u8)> =
            pixels.filter(|&(index, colour)| colour != new.frame.pixels()[index]).collect();

        // A change and its reverse have the same hash difference, so one old colour tells them
        // apart.
        let (_, first_old_colour) = old_pixels[0];
        let id = hash_difference.wrapping_add(first_old_colour.into());
        if !self.change_ids.insert((action, id)) {
            return;
        }

        let change = Change { old_pixels, hash_difference, basis };
        for state in 0..self.states.len() {
            if change.applies_to(&self.states[state].frame) {
                let expected_hash = self.states[state].frame_hash ^ hash_difference;
                self.link_or_wait(Forecast { from: state, action, basis }, expected_hash);
            }
        }
        self.changes.entry(action).or_default().push(change);
    }

    fn link_or_wait(&mut self, forecast: Forecast, expected_hash: u64) {
        match self.state_by_hash.get(&expected_hash) {
            Some(&state) => self.new_links.push(forecast.leading_to(state)),
            None => self.waiting.entry(expected_hash).or_default().push(forecast),
        }
    }
}

impl Forecast {
    fn leading_to(self, state: usize) -> Link {
        Link { from: self.from, action: self.action, to: state, basis: self.basis }
    }
}

impl Change {
    fn applies_to(&self, frame: &Frame) -> bool {
        self.old_pixels.iter().all(|&(index, colour)| frame.pixels()[index] == colour)
    }
}

/// Guesses how `next_arrow` will shift an object, given that `last_arrow` shifted it by
/// `last_shift`. An object that moved against the arrow, like a mirror image, keeps doing so on
/// that axis.
fn extrapolate_shift(last_shift: Shift, last_arrow: Action, next_arrow: Action) -> Option<Shift> {
    let last = direction_of(last_arrow)?;
    let next = direction_of(next_arrow)?;
    // 1 for the same arrow, -1 for the opposite arrow, and 0 for an arrow at a right angle.
    let alignment = last.right * next.right + last.down * next.down;
    if alignment == 0 {
        Some(next.times(last_shift.manhattan_length()))
    } else {
        Some(last_shift.times(alignment))
    }
}

/// The layout's hash after the objects have shifted, or `None` if no object shifts.
fn shifted_layout_hash(
    objects: &[Object],
    shift_of: impl Fn(&Object) -> Option<Shift>,
) -> Option<u64> {
    let any_shifts = objects.iter().any(|object| shift_of(object).is_some());
    any_shifts.then(|| layout_hash(objects, shift_of))
}

/// Hashes the kinds and positions of the objects, in any order, after moving each by its shift.
fn layout_hash(objects: &[Object], shift_of: impl Fn(&Object) -> Option<Shift>) -> u64 {
    let mut hash: u64 = 0;
    for object in objects {
        let shift = shift_of(object).unwrap_or(Shift::ZERO);
        let x = object.x as i32 + shift.right;
        let y = object.y as i32 + shift.down;
        hash = hash.wrapping_add(scramble(object.kind ^ (1000 * y + x) as u64));
    }
    hash
}

/// A Zobrist hash: the XOR of one number for each pixel and its colour. The same change of pixels
/// therefore flips the same bits in any frame's hash.
fn frame_hash(frame: &Frame) -> u64 {
    let mut hash = 0;
    for (index, &colour) in frame.pixels().iter().enumerate() {
        hash ^= scramble(16 * index as u64 + u64::from(colour) + 1);
    }
    hash
}

/// SplitMix64's finaliser.
fn scramble(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
