//! Lists the actions that are worth trying in a state. Each candidate carries hashes that group it
//! with similar actions, so that what is learnt about one action carries over to the others.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::games::players::movement::{Shift, Shifts};
use crate::games::players::predictor::{Input, OFF_BOARD};
use crate::games::{Action, Frame, Object, PIXELS, SIDE, landmarks};

/// An object with a larger area may do different things in different places, so it is clicked at
/// every point of a lattice instead of only at its centre.
const MAX_BUTTON_AREA: usize = PIXELS / 16;
const LATTICE_SPACING: usize = 8;
const MAX_TARGETS: usize = 8;

/// What is known about the board in one state.
pub(crate) struct Scene<'a> {
    pub(crate) frame: &'a Frame,
    pub(crate) objects: &'a [Object],
    pub(crate) shifts: &'a Shifts,
    /// The frame with which the level began.
    pub(crate) first_frame: &'a Frame,
}

/// An action that is worth trying.
pub(crate) struct Candidate {
    pub(crate) action: Action,
    /// A prior factor on the action's value, which is 1 for an ordinary action.
    pub(crate) weight: f32,
    /// The landmarks that are nearest to the piece after this action has moved it.
    pub(crate) targets: Vec<Target>,
    /// Groups an action at one position, across all states. Clicks share a spot if they hit the
    /// same kind of object at the same pixel. Presses of a key do if the pieces are in the same
    /// positions.
    pub(crate) spot: u64,
    /// Groups similar actions at any position. Clicks share a class if they hit the same kind of
    /// object. Key presses do if they move the piece onto the same colours.
    pub(crate) class: u64,
    /// The predictor's view of this action.
    pub(crate) input: Input,
}

/// A landmark that the piece could head for.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) colour: u8,
    /// The pixel at the landmark's centre.
    pub(crate) centre: usize,
    /// The pixel at the piece's centre, before the piece moves.
    pub(crate) piece_centre: usize,
    /// How many further moves the piece needs to reach the landmark, if nothing is in the way.
    pub(crate) distance: f32,
}

impl Scene<'_> {
    /// A single click in `available` stands for all clicks.
    pub(crate) fn candidates(&self, available: &[Action]) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for &action in available {
            if matches!(action, Action::Click { .. }) {
                candidates.extend(self.objects.iter().flat_map(|object| self.clicks_on(object)));
            } else {
                candidates.push(self.key_press(action));
            }
        }
        candidates
    }

    fn clicks_on(&self, object: &Object) -> Vec<Candidate> {
        let is_large = object.pixels.len() > MAX_BUTTON_AREA;
        let mut pixels = Vec::new();
        if is_large {
            pixels.extend(object.pixels.iter().copied().filter(|&pixel| is_on_lattice(pixel)));
        }
        if pixels.is_empty() {
            pixels.push(object.centre());
        }

        // A large object's shape changes with everything that lies on it, so its class is its
        // colour.
        let class = if is_large { u64::from(object.colour) } else { object.kind };
        let weight = if is_large { 0.5 } else { 1.0 };
        let stride = (object.width.max(object.height) / 2).clamp(1, 4);
        let click = |pixel: usize| {
            let action = Action::click(pixel);
            Candidate {
                action,
                weight,
                targets: Vec::new(),
                spot: hash((class, pixel)),
                class,
                input: Input::new(self.frame, pixel, stride, action),
            }
        };
        pixels.into_iter().map(click).collect()
    }

    fn key_press(&self, action: Action) -> Candidate {
        let pieces: Vec<&Object> =
            self.objects.iter().filter(|object| self.is_piece(object)).collect();
        let main_piece = pieces.iter().max_by_key(|piece| piece.pixels.len());
        let shift = main_piece.and_then(|piece| self.shifts.get(&(piece.kind, action)).copied());

        // The predictor looks around the piece, or at the whole board if no piece is known.
        let centre = main_piece.map_or(PIXELS / 2 + SIDE / 2, |piece| piece.centre());
        let stride = match (main_piece, shift) {
            (Some(_), Some(shift)) => shift.stride(),
            (Some(piece), None) => piece.width.max(piece.height),
            (None, _) => SIDE / 8,
        };

        let class = match (main_piece, shift) {
            (Some(piece), Some(shift)) => hash(colours_under(self.frame, piece, shift)),
            // The key may act on whatever the piece covers, which was visible in the first frame.
            (Some(piece), None) => {
                hash((action, colours_under(self.first_frame, piece, Shift::ZERO)))
            }
            (None, _) => hash(action),
        };
        let placements: Vec<u64> = pieces.iter().map(|piece| placement_hash(piece)).collect();
        let position = if pieces.is_empty() { hash(self.frame) } else { hash(placements) };

        let leaves_board = shift.is_some_and(|shift| shift.apply(centre).is_none());
        let weight = if action == Action::Undo {
            // An undo seldom leads anywhere new.
            0.02
        } else if leaves_board {
            0.05
        } else {
            1.0
        };

        Candidate {
            action,
            weight,
            targets: shift.map_or(Vec::new(), |shift| self.nearest_targets(centre, shift)),
            spot: hash((action, position, class)),
            class,
            input: Input::new(self.frame, centre, stride, action),
        }
    }

    /// The landmarks that are nearest to the piece once it has moved by `shift`.
    fn nearest_targets(&self, piece_centre: usize, shift: Shift) -> Vec<Target> {
        let x = (piece_centre % SIDE) as i32 + shift.right;
        let y = (piece_centre / SIDE) as i32 + shift.down;

        let mut targets = Vec::new();
        for landmark in landmarks(self.objects).filter(|object| !self.is_piece(object)) {
            let centre = landmark.centre();
            let pixels_away =
                x.abs_diff((centre % SIDE) as i32) + y.abs_diff((centre / SIDE) as i32);
            let distance = pixels_away as f32 / shift.stride() as f32;
            targets.push(Target { colour: landmark.colour, centre, piece_centre, distance });
        }
        targets.sort_by(|a, b| a.distance.total_cmp(&b.distance));
        targets.truncate(MAX_TARGETS);
        targets
    }

    /// Whether some key is known to move objects of this kind.
    fn is_piece(&self, object: &Object) -> bool {
        Action::KEYS.iter().any(|&key| self.shifts.contains_key(&(object.kind, key)))
    }
}

/// A hash of an object's kind and position.
pub(crate) fn placement_hash(object: &Object) -> u64 {
    hash((object.kind, object.x, object.y))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn is_on_lattice(pixel: usize) -> bool {
    let is_on_line = |coordinate: usize| coordinate % LATTICE_SPACING == LATTICE_SPACING / 2;
    is_on_line(pixel % SIDE) && is_on_line(pixel / SIDE)
}

/// A bit set of the colours that a piece would cover after a shift, except the piece's own colour.
fn colours_under(frame: &Frame, piece: &Object, shift: Shift) -> u32 {
    let mut colours = 0;
    for &pixel in &piece.pixels {
        let colour = shift.apply(pixel).map_or(OFF_BOARD, |shifted| frame.pixels()[shifted]);
        if colour != piece.colour {
            colours |= 1 << colour;
        }
    }
    colours
}
