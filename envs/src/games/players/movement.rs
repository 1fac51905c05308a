//! Learns which objects the arrow keys move, and how far. Such an object is called a piece.

use std::collections::BTreeMap;

use crate::games::{Action, Object, SIDE, moves};

/// A displacement in pixels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shift {
    pub(crate) right: i32,
    pub(crate) down: i32,
}

/// The shift that a key gives a piece, by the piece's [`Object::kind`] and the key.
pub(crate) type Shifts = BTreeMap<(u64, Action), Shift>;

/// Each arrow key, with the direction in which it points.
const ARROWS: [(Action, Shift); 4] = [
    (Action::Up, Shift { right: 0, down: -1 }),
    (Action::Down, Shift { right: 0, down: 1 }),
    (Action::Left, Shift { right: -1, down: 0 }),
    (Action::Right, Shift { right: 1, down: 0 }),
];

/// A shift of one pixel in the direction of an arrow key, or `None` for any other action.
pub(crate) fn direction_of(action: Action) -> Option<Shift> {
    ARROWS.iter().find(|(arrow, _)| *arrow == action).map(|(_, direction)| *direction)
}

pub(crate) fn opposite_arrow(action: Action) -> Option<Action> {
    match action {
        Action::Up => Some(Action::Down),
        Action::Down => Some(Action::Up),
        Action::Left => Some(Action::Right),
        Action::Right => Some(Action::Left),
        _ => None,
    }
}

impl Shift {
    pub(crate) const ZERO: Self = Self { right: 0, down: 0 };

    pub(crate) fn between(from: &Object, to: &Object) -> Self {
        Self { right: to.x as i32 - from.x as i32, down: to.y as i32 - from.y as i32 }
    }

    pub(crate) fn times(self, factor: i32) -> Self {
        Self { right: factor * self.right, down: factor * self.down }
    }

    pub(crate) fn manhattan_length(self) -> i32 {
        self.right.abs() + self.down.abs()
    }

    /// The length along the axis on which the shift is longer.
    pub(crate) fn stride(self) -> usize {
        self.right.abs().max(self.down.abs()) as usize
    }

    /// The index of `pixel` after this shift, or `None` if the pixel would leave the board.
    pub(crate) fn apply(self, pixel: usize) -> Option<usize> {
        let x = (pixel % SIDE).checked_add_signed(self.right as isize)?;
        let y = (pixel / SIDE).checked_add_signed(self.down as isize)?;
        (x < SIDE && y < SIDE).then_some(SIDE * y + x)
    }

    fn signum(self) -> Self {
        Self { right: self.right.signum(), down: self.down.signum() }
    }
}

/// The moves that have been observed so far.
#[derive(Default)]
pub(crate) struct Movement {
    evidence_by_kind: BTreeMap<u64, Evidence>,
}

/// How the objects of one kind have responded to the arrow keys.
#[derive(Default)]
struct Evidence {
    times_moved: usize,
    /// How often, since its first move, such an object stood still while another object moved.
    times_stood: usize,
    /// How often each arrow has caused each shift.
    votes: BTreeMap<(Action, Shift), usize>,
}

impl Movement {
    /// Learns from the objects before and after one action.
    pub(crate) fn learn(&mut self, before: &[Object], action: Action, after: &[Object]) {
        let moved = moves(before, after);
        if moved.is_empty() || direction_of(action).is_none() {
            return;
        }

        for object in before {
            let has_stood = moved.iter().all(|(from, _)| from.pixels != object.pixels);
            if has_stood && let Some(evidence) = self.evidence_by_kind.get_mut(&object.kind) {
                evidence.times_stood += 1;
            }
        }
        for (from, to) in moved {
            let evidence = self.evidence_by_kind.entry(from.kind).or_default();
            evidence.times_moved += 1;
            *evidence.votes.entry((action, Shift::between(from, to))).or_default() += 1;
        }
    }

    /// Each piece's commonest shift for each arrow.
    ///
    /// An object counts as a piece if it moves more often than it stands still, which excludes a
    /// box that is pushed. Once one arrow has moved a piece in the arrow's own direction, the
    /// untried arrows are assumed to move the piece equally far in theirs.
    pub(crate) fn shifts(&self) -> Shifts {
        let mut shifts = Shifts::new();
        for (&kind, evidence) in &self.evidence_by_kind {
            if evidence.times_moved <= evidence.times_stood {
                continue;
            }
            let step_length = evidence.step_length();
            for (arrow, direction) in ARROWS {
                let assumed = step_length.map(|length| direction.times(length));
                if let Some(shift) = evidence.commonest_shift(arrow).or(assumed) {
                    shifts.insert((kind, arrow), shift);
                }
            }
        }
        shifts
    }
}

impl Evidence {
    fn commonest_shift(&self, arrow: Action) -> Option<Shift> {
        let votes = self.votes.iter().filter(|((action, _), _)| *action == arrow);
        votes.max_by_key(|(_, count)| **count).map(|((_, shift), _)| *shift)
    }

    /// How far the object moves for the first arrow that moves it in the arrow's own direction.
    fn step_length(&self) -> Option<i32> {
        ARROWS.iter().find_map(|&(arrow, direction)| {
            let shift = self.commonest_shift(arrow)?;
            (shift.signum() == direction).then(|| shift.manhattan_length())
        })
    }
}
