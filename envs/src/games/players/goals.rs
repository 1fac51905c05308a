//! Guesses at the colours that a board of tiles should get.

use std::collections::{BTreeMap, BTreeSet};

use crate::games::{LETTERS, Object, PIXELS, SIDE, regions};

/// Of those that follow from marks.
const MOST_GOALS: usize = 128;

#[derive(Clone)]
pub(crate) struct Goal {
    /// One for each tile.
    pub(crate) colours: Vec<u8>,
    pub(crate) name: String,
}

/// `tiles` can take the colours of `cycle`, and `fixed` are the other small objects.
pub(crate) struct Board<'a> {
    pub(crate) tiles: Vec<&'a Object>,
    pub(crate) fixed: Vec<&'a Object>,
    pub(crate) cycle: &'a [u8],
}

impl Board<'_> {
    /// A copy of each fixed pattern that has the tiles' layout and colours.
    pub(crate) fn copies(&self) -> Vec<Goal> {
        let fixed: BTreeMap<_, _> =
            self.fixed.iter().map(|each| (each.pixels[0], each.colour)).collect();
        let copy = |&first: &usize| {
            let twin = |tile: &&Object| {
                let colour = fixed.get(&(tile.pixels[0] - self.tiles[0].pixels[0] + first));
                colour.copied().filter(|colour| self.cycle.contains(colour))
            };
            let name = format!("Copy the pattern at {},{}.", first % SIDE, first / SIDE);
            Some(Goal { colours: self.tiles.iter().map(twin).collect::<Option<_>>()?, name })
        };
        fixed.keys().filter_map(copy).collect()
    }

    pub(crate) fn plain(&self) -> Vec<Goal> {
        let plain = |&colour: &u8| Goal {
            colours: vec![colour; self.tiles.len()],
            name: format!("Make them all {}.", LETTERS[usize::from(colour)]),
        };
        self.cycle.iter().map(plain).collect()
    }

    /// Every colouring in which tiles agree if their nearest marks look alike. A mark is a fixed
    /// object smaller than a tile, and its look includes the colours of the marks that it touches.
    pub(crate) fn by_marks(&self) -> Vec<Goal> {
        let mut marks = [None; PIXELS];
        for mark in self.fixed.iter().filter(|each| each.pixels.len() < self.tiles[0].pixels.len())
        {
            mark.pixels.iter().for_each(|&at| marks[at] = Some(mark.colour));
        }
        let pictures = regions(|at| marks[at].map(drop));
        let look = |tile: &&Object| {
            // In half pixels, from the tile's true middle.
            let (x, y) = (2 * tile.x + tile.width - 1, 2 * tile.y + tile.height - 1);
            let distance =
                |at: usize| x.abs_diff(at % SIDE * 2).pow(2) + y.abs_diff(at / SIDE * 2).pow(2);
            let pixels = pictures.iter().flat_map(|((), all)| all.iter().map(move |&at| (at, all)));
            let (nearest, picture) = pixels.min_by_key(|(at, _)| distance(*at))?;
            Some((marks[nearest], BTreeSet::from_iter(picture.iter().map(|&at| marks[at]))))
        };
        let looks = Vec::from_iter(self.tiles.iter().map(look));
        let (kinds, base) = (BTreeSet::from_iter(&looks), self.cycle.len());
        let count = base.checked_pow(kinds.len() as u32).filter(|count| *count <= MOST_GOALS);
        let goal = |digits: usize| {
            let digit =
                |look| digits / base.pow(kinds.range::<&_, _>(..look).count() as u32) % base;
            let colours = looks.iter().map(|look| self.cycle[digit(look)]).collect();
            Goal { colours, name: "Give one colour to those with the same mark.".to_owned() }
        };
        (0..count.filter(|_| kinds.len() > 1).unwrap_or(0)).map(goal).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::games::{Frame, find_objects};

    use super::Board;

    #[test]
    fn twenty_tiles_with_two_kinds_of_mark_have_four_colourings() {
        // Rows of ten tiles, each with a dot below it. Every third dot is of another colour.
        let frame = Frame::from_fn(|at| match (at % 64, at / 64) {
            (x @ ..60, 0..=3 | 10..=13) if x % 6 < 4 => 9,
            (x @ ..60, 5 | 15) if x % 6 == 1 => 2 + u8::from(x / 6 % 3 == 0),
            _ => 0,
        });
        let objects = find_objects(&frame, |at| frame.pixels()[at] == 0);
        let (tiles, fixed) = objects.iter().partition(|each| each.colour == 9);
        let goals = Board { tiles, fixed, cycle: &[8, 9] }.by_marks();
        let colouring = |[rest, third]: [u8; 2]| {
            Vec::from_iter((0..20).map(|tile| if tile % 10 % 3 == 0 { third } else { rest }))
        };
        let found = Vec::from_iter(goals.into_iter().map(|goal| goal.colours));
        assert_eq!(found, [[8, 8], [9, 8], [8, 9], [9, 9]].map(colouring));
    }
}
