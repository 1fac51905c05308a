//! The actions that are worth a try in a state, and what each has in common with others.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::games::players::movement::{Shift, Shifts};
use crate::games::players::predictor::Input;
use crate::games::{Action, Frame, Object, PIXELS, SIDE, landmarks};

/// A larger object may do different things at different places, so it is clicked on a lattice.
const LARGEST_BUTTON: usize = PIXELS / 16;
const LATTICE: usize = 8;
const MOST_TARGETS: usize = 8;

pub(crate) struct Scene<'a> {
    pub(crate) frame: &'a Frame,
    pub(crate) objects: &'a [Object],
    pub(crate) shifts: &'a Shifts,
    /// The level's first frame.
    pub(crate) first: &'a Frame,
}

pub(crate) struct Candidate {
    pub(crate) action: Action,
    pub(crate) weight: f32,
    /// The nearest landmarks to where it takes the piece.
    pub(crate) targets: Vec<Target>,
    /// The same for a click on such an object at this place, or for a key while its pieces are
    /// here, in any state.
    pub(crate) spot: u64,
    /// The same for clicks on such objects, or for keys with the same colours ahead, anywhere.
    pub(crate) class: u64,
    pub(crate) input: Input,
}

#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) colour: u8,
    pub(crate) centre: usize,
    /// The piece's centre before its move.
    pub(crate) piece: usize,
    /// After that move, in moves.
    pub(crate) distance: f32,
}

impl Scene<'_> {
    /// `available` has one click for all.
    pub(crate) fn candidates(&self, available: &[Action]) -> Vec<Candidate> {
        let of = |&action| match action {
            Action::Click { .. } => {
                self.objects.iter().flat_map(|each| self.clicks(each)).collect()
            }
            key => vec![self.key(key)],
        };
        available.iter().flat_map(of).collect()
    }

    fn clicks(&self, object: &Object) -> Vec<Candidate> {
        let is_large = object.pixels.len() > LARGEST_BUTTON;
        let is_on_lattice =
            |at: &usize| [at % SIDE, at / SIDE].iter().all(|n| n % LATTICE == LATTICE / 2);
        let lattice = object.pixels.iter().copied().filter(|at| is_large && is_on_lattice(at));
        let mut places: Vec<usize> = lattice.collect();
        if places.is_empty() {
            places.push(object.centre());
        }
        // A large object's shape changes with all that lies on it.
        let (class, weight) =
            if is_large { (object.colour.into(), 0.5) } else { (object.kind, 1.0) };
        let stride = (object.width.max(object.height) / 2).clamp(1, 4);
        let click = |at| {
            let action = Action::click(at);
            let input = Input::new(self.frame, at, stride, action);
            Candidate { action, weight, targets: Vec::new(), spot: hash((class, at)), class, input }
        };
        places.into_iter().map(click).collect()
    }

    fn key(&self, action: Action) -> Candidate {
        let pieces = Vec::from_iter(self.objects.iter().filter(|each| self.is_piece(each)));
        let piece = pieces.iter().max_by_key(|piece| piece.pixels.len());
        let shift = piece.and_then(|piece| self.shifts.get(&(piece.kind, action)).copied());
        let (centre, stride, class) = match (piece, shift) {
            (Some(piece), Some(shift)) => {
                (piece.centre(), length(shift), hash(colours_under(self.frame, piece, shift)))
            }
            (Some(piece), None) => {
                // What the piece hides now was to be seen at the start.
                let class = hash((action, colours_under(self.first, piece, (0, 0))));
                (piece.centre(), piece.width.max(piece.height), class)
            }
            (None, _) => (PIXELS / 2 + SIDE / 2, SIDE / 8, hash(action)),
        };
        let places = Vec::from_iter(pieces.iter().map(|piece| placed(piece)));
        let place = if pieces.is_empty() { hash(self.frame) } else { hash(places) };
        let leaves_board = shift.is_some_and(|shift| shifted(centre, shift).is_none());
        Candidate {
            action,
            // An undo seldom leads anywhere new.
            weight: if action == Action::Undo {
                0.02
            } else if leaves_board {
                0.05
            } else {
                1.0
            },
            targets: shift.map_or(Vec::new(), |shift| self.targets(centre, shift)),
            spot: hash((action, place, class)),
            class,
            input: Input::new(self.frame, centre, stride, action),
        }
    }

    fn targets(&self, piece: usize, shift: Shift) -> Vec<Target> {
        let (x, y) = ((piece % SIDE) as i32 + shift.0, (piece / SIDE) as i32 + shift.1);
        let target = |each: &Object| {
            let centre = each.centre();
            let pixels = x.abs_diff((centre % SIDE) as i32) + y.abs_diff((centre / SIDE) as i32);
            let distance = pixels as f32 / length(shift) as f32;
            Target { colour: each.colour, centre, piece, distance }
        };
        let others = landmarks(self.objects).filter(|each| !self.is_piece(each));
        let mut targets: Vec<Target> = others.map(target).collect();
        targets.sort_by(|a, b| a.distance.total_cmp(&b.distance));
        targets.truncate(MOST_TARGETS);
        targets
    }

    fn is_piece(&self, object: &Object) -> bool {
        Action::KEYS.iter().any(|&key| self.shifts.contains_key(&(object.kind, key)))
    }
}

/// Identifies an object together with its place.
pub(crate) fn placed(object: &Object) -> u64 {
    hash((object.kind, object.x, object.y))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn length((right, down): Shift) -> usize {
    right.abs().max(down.abs()) as usize
}

/// `None` off the board.
fn shifted(pixel: usize, (right, down): Shift) -> Option<usize> {
    let moved = |at: usize, by: i32| at.checked_add_signed(by as isize).filter(|at| *at < SIDE);
    Some(SIDE * moved(pixel / SIDE, down)? + moved(pixel % SIDE, right)?)
}

/// Those that a piece would cover after a shift, with a bit for each.
fn colours_under(frame: &Frame, piece: &Object, shift: Shift) -> u32 {
    let colours =
        piece.pixels.iter().map(|&at| shifted(at, shift).map_or(16, |at| frame.pixels()[at]));
    colours.filter(|colour| *colour != piece.colour).fold(0, |set, colour| set | 1 << colour)
}
