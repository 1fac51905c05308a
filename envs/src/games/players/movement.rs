//! Learns which objects the keys move, and by how much.

use std::collections::BTreeMap;

use crate::games::{Action, Object, moves};

/// Right and down, in pixels.
pub(crate) type Shift = (i32, i32);
/// By an object's kind and a key.
pub(crate) type Shifts = BTreeMap<(u64, Action), Shift>;

/// Opposites are neighbours.
pub(crate) const ARROWS: [(Action, Shift); 4] = [
    (Action::Up, (0, -1)),
    (Action::Down, (0, 1)),
    (Action::Left, (-1, 0)),
    (Action::Right, (1, 0)),
];

#[derive(Default)]
pub(crate) struct Movement(BTreeMap<u64, Evidence>);

#[derive(Default)]
struct Evidence {
    moved: usize,
    /// Steps since its first move at which it stood while something else moved.
    stood: usize,
    votes: BTreeMap<(Action, Shift), usize>,
}

impl Movement {
    pub(crate) fn learn(&mut self, before: &[Object], action: Action, after: &[Object]) {
        let moved = moves(before, after);
        if moved.is_empty() || ARROWS.iter().all(|(arrow, _)| *arrow != action) {
            return;
        }
        for object in
            before.iter().filter(|own| moved.iter().all(|(from, _)| from.pixels != own.pixels))
        {
            self.0.entry(object.kind).and_modify(|evidence| evidence.stood += 1);
        }
        for (from, to) in moved {
            let evidence = self.0.entry(from.kind).or_default();
            let shift = (to.x as i32 - from.x as i32, to.y as i32 - from.y as i32);
            evidence.moved += 1;
            *evidence.votes.entry((action, shift)).or_default() += 1;
        }
    }

    /// The commonest shifts of what moves more often than it stands, and so of no box that is
    /// pushed. If one arrow moves it the way that it points, the untried ones are taken to.
    pub(crate) fn shifts(&self) -> Shifts {
        let mut shifts = Shifts::new();
        for (&kind, evidence) in self.0.iter().filter(|(_, each)| each.moved > each.stood) {
            let commonest = |arrow: Action| {
                let votes = evidence.votes.iter().filter(|((action, _), _)| *action == arrow);
                votes.max_by_key(|(_, count)| **count).map(|((_, shift), _)| *shift)
            };
            let length = ARROWS.iter().find_map(|&(arrow, (right, down))| {
                let (x, y) = commonest(arrow)?;
                ((x.signum(), y.signum()) == (right, down)).then(|| x.abs() + y.abs())
            });
            for (arrow, (right, down)) in ARROWS {
                let assumed = length.map(|length| (length * right, length * down));
                shifts.extend(commonest(arrow).or(assumed).map(|shift| ((kind, arrow), shift)));
            }
        }
        shifts
    }
}
