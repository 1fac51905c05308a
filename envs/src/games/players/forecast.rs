//! Foresees which untried actions lead to states that are known. Those need no try, and serve as
//! short cuts.

use std::collections::{HashMap, HashSet};

use crate::games::players::movement::{ARROWS, Shift, Shifts};
use crate::games::{Action, Frame, Object, PIXELS, moves};

/// What a forecast rests on.
#[derive(Clone, Copy)]
pub(crate) enum Basis {
    /// The action has changed these very pixels in another state.
    Repeat,
    /// The opposite arrow has made the opposite change.
    Reverse,
    /// The pieces move as they have before.
    Shift,
}

#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) from: usize,
    pub(crate) action: Action,
    pub(crate) to: usize,
    pub(crate) basis: Basis,
}

/// Pixels with their colours before, and what changing them adds to a frame's key.
struct Change {
    before: Vec<(usize, u8)>,
    key: u64,
    basis: Basis,
}

#[derive(Default)]
pub(crate) struct Forecasts {
    /// Each state's frame, key and objects.
    states: Vec<(Frame, u64, Vec<Object>)>,
    changes: HashMap<Action, Vec<Change>>,
    seen_changes: HashSet<(Action, u64)>,
    /// States by their frames' keys and by their layouts, and the forecasts that wait for one.
    known: HashMap<u64, usize>,
    waiting: HashMap<u64, Vec<(usize, Action, Basis)>>,
    /// Those that have not been taken yet.
    pub(crate) links: Vec<Link>,
}

impl Forecasts {
    /// Adds the next state of the graph, with its actions and the step that led there.
    pub(crate) fn add(
        &mut self,
        (frame, mut objects): (Frame, Vec<Object>),
        actions: impl Iterator<Item = Action>,
        arrival: Option<(usize, Action)>,
        shifts: &Shifts,
    ) {
        objects.retain(|each| each.pixels.len() <= PIXELS / 16);
        let state = self.states.len();
        let pixels = frame.pixels().iter().enumerate();
        let key = pixels.fold(0, |key, (at, &colour)| key ^ pixel_key(at, colour));
        for own in [key, layout(&objects, |_| None)] {
            self.known.insert(own, state);
            let waiting = self.waiting.remove(&own).into_iter().flatten();
            self.links.extend(waiting.map(|(from, action, basis)| Link {
                from,
                action,
                to: state,
                basis,
            }));
        }
        let moved = arrival.map_or(Vec::new(), |(from, _)| moves(&self.states[from].2, &objects));
        let mut forecasts = Vec::new();
        for action in actions {
            let changes = self.changes.get(&action).into_iter().flatten();
            let fitting = changes.filter(|change| change.fits(&frame));
            forecasts.extend(fitting.map(|change| (action, key ^ change.key, change.basis)));
            let by_kind = |each: &Object| shifts.get(&(each.kind, action)).copied();
            let as_last = |each: &Object| {
                let (from, to) = moved.iter().find(|(_, to)| to.pixels[0] == each.pixels[0])?;
                turned(
                    (to.x as i32 - from.x as i32, to.y as i32 - from.y as i32),
                    arrival?.1,
                    action,
                )
            };
            for shift in [&by_kind as &dyn Fn(&Object) -> _, &as_last] {
                if objects.iter().any(|each| shift(each).is_some()) {
                    forecasts.push((action, layout(&objects, shift), Basis::Shift));
                }
            }
        }
        forecasts
            .into_iter()
            .for_each(|(action, key, basis)| self.expect((state, action, basis), key));
        self.states.push((frame, key, objects));
    }

    /// Takes a step between two different states.
    pub(crate) fn learn(&mut self, from: usize, action: Action, to: usize) {
        self.add_change((from, to), action, Basis::Repeat);
        if let Some(place) = ARROWS.iter().position(|(arrow, _)| *arrow == action) {
            self.add_change((to, from), ARROWS[place ^ 1].0, Basis::Reverse);
        }
    }

    fn add_change(&mut self, (from, to): (usize, usize), action: Action, basis: Basis) {
        let ((old, old_key, _), (new, new_key, _)) = (&self.states[from], &self.states[to]);
        let key = old_key ^ new_key;
        let pixels = old.pixels().iter().copied().enumerate();
        let before: Vec<_> = pixels.filter(|&(at, colour)| colour != new.pixels()[at]).collect();
        // A change and its reverse have the same key.
        if !self.seen_changes.insert((action, key.wrapping_add(before[0].1.into()))) {
            return;
        }
        let change = Change { before, key, basis };
        for state in 0..self.states.len() {
            if change.fits(&self.states[state].0) {
                self.expect((state, action, basis), self.states[state].1 ^ key);
            }
        }
        self.changes.entry(action).or_default().push(change);
    }

    fn expect(&mut self, (from, action, basis): (usize, Action, Basis), key: u64) {
        match self.known.get(&key) {
            Some(&to) => self.links.push(Link { from, action, to, basis }),
            None => self.waiting.entry(key).or_default().push((from, action, basis)),
        }
    }
}

impl Change {
    fn fits(&self, frame: &Frame) -> bool {
        self.before.iter().all(|&(at, colour)| frame.pixels()[at] == colour)
    }
}

/// What `next` does to an object that `last` has shifted so. A mirror image stays one.
fn turned((x, y): Shift, last: Action, next: Action) -> Option<Shift> {
    let direction = |action| ARROWS.iter().find(|(arrow, _)| *arrow == action).map(|each| each.1);
    let (last, next) = direction(last).zip(direction(next))?;
    Some(match last.0 * next.0 + last.1 * next.1 {
        0 => (next.0 * (x.abs() + y.abs()), next.1 * (x.abs() + y.abs())),
        sign => (sign * x, sign * y),
    })
}

/// Tells states apart by their small objects, each shifted so.
fn layout(objects: &[Object], shift: impl Fn(&Object) -> Option<Shift>) -> u64 {
    let placed = |each: &Object| {
        let (right, down) = shift(each).unwrap_or((0, 0));
        scramble(each.kind ^ (1000 * (each.y as i32 + down) + each.x as i32 + right) as u64)
    };
    objects.iter().map(placed).fold(0, u64::wrapping_add)
}

fn pixel_key(at: usize, colour: u8) -> u64 {
    scramble(16 * at as u64 + u64::from(colour) + 1)
}

/// SplitMix64's finaliser.
fn scramble(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
