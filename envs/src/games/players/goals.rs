//! Guesses which colouring of a board's tiles would win the level, for the cluster solver.

use std::collections::{BTreeMap, BTreeSet};

use crate::games::{LETTERS, Object, PIXELS, SIDE, regions};

/// If the marks allow more colourings than this, none of those colourings is tried.
const MAX_MARK_GOALS: usize = 128;

/// A colouring that might win the level.
#[derive(Clone)]
pub(crate) struct Goal {
    /// The colour of each tile.
    pub(crate) colours: Vec<u8>,
    /// The reasoning that the teacher gives for pursuing this goal.
    pub(crate) description: String,
}

pub(crate) struct Board<'a> {
    /// The objects that clicks can recolour, in reading order.
    pub(crate) tiles: Vec<&'a Object>,
    /// The other small objects.
    pub(crate) fixed: Vec<&'a Object>,
    /// The colours that a tile can take.
    pub(crate) cycle: &'a [u8],
}

/// The appearance of the mark that is nearest to a tile.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MarkLook {
    /// The colour of the mark's pixel that is nearest to the tile.
    nearest_colour: Option<u8>,
    /// The colours of the mark and of all the marks that are joined to it.
    all_colours: BTreeSet<Option<u8>>,
}

impl Board<'_> {
    /// One goal for each pattern of fixed objects that has the tiles' layout and colours: to copy
    /// it.
    pub(crate) fn copy_goals(&self) -> Vec<Goal> {
        let colour_by_first_pixel: BTreeMap<usize, u8> =
            self.fixed.iter().map(|object| (object.pixels[0], object.colour)).collect();

        let copy_pattern_at = |&origin: &usize| {
            let mut colours = Vec::new();
            for tile in &self.tiles {
                let offset = tile.pixels[0] - self.tiles[0].pixels[0];
                let colour = *colour_by_first_pixel.get(&(origin + offset))?;
                if !self.cycle.contains(&colour) {
                    return None;
                }
                colours.push(colour);
            }
            let description = format!("Copy the pattern at {},{}.", origin % SIDE, origin / SIDE);
            Some(Goal { colours, description })
        };
        colour_by_first_pixel.keys().filter_map(copy_pattern_at).collect()
    }

    /// One goal for each colour: to give every tile that colour.
    pub(crate) fn single_colour_goals(&self) -> Vec<Goal> {
        let goal = |&colour: &u8| Goal {
            colours: vec![colour; self.tiles.len()],
            description: format!("Make them all {}.", LETTERS[usize::from(colour)]),
        };
        self.cycle.iter().map(goal).collect()
    }

    /// Every colouring in which tiles have the same colour if their nearest marks look alike. A
    /// mark is a fixed object that is smaller than a tile.
    pub(crate) fn mark_goals(&self) -> Vec<Goal> {
        let looks = self.nearest_mark_looks();
        let distinct_looks: BTreeSet<_> = looks.iter().collect();
        let base = self.cycle.len();
        let goal_count = match base.checked_pow(distinct_looks.len() as u32) {
            Some(count) if distinct_looks.len() > 1 && count <= MAX_MARK_GOALS => count,
            _ => return Vec::new(),
        };

        // A goal's number, written in `base`, has one digit for each look: the colour of its tiles.
        let digit_positions: Vec<u32> = looks
            .iter()
            .map(|look| distinct_looks.iter().take_while(|&&other| other < look).count() as u32)
            .collect();
        let goal = |number: usize| {
            let digits = digit_positions.iter().map(|&position| number / base.pow(position) % base);
            Goal {
                colours: digits.map(|digit| self.cycle[digit]).collect(),
                description: "Give one colour to those with the same mark.".to_owned(),
            }
        };
        (0..goal_count).map(goal).collect()
    }

    /// The look of each tile's nearest mark, or `None` for each tile if the board has no marks.
    fn nearest_mark_looks(&self) -> Vec<Option<MarkLook>> {
        let mut mark_colours = [None; PIXELS];
        for object in &self.fixed {
            if object.pixels.len() < self.tiles[0].pixels.len() {
                for &pixel in &object.pixels {
                    mark_colours[pixel] = Some(object.colour);
                }
            }
        }
        // Marks that touch form one group, whatever their colours.
        let groups = regions(|pixel| mark_colours[pixel].map(|_| ()));

        let look_near = |tile: &Object| {
            let pixels_with_groups =
                groups.iter().flat_map(|(_, group)| group.iter().map(move |&pixel| (pixel, group)));
            let (nearest, group) =
                pixels_with_groups.min_by_key(|&(pixel, _)| squared_distance(tile, pixel))?;
            Some(MarkLook {
                nearest_colour: mark_colours[nearest],
                all_colours: group.iter().map(|&pixel| mark_colours[pixel]).collect(),
            })
        };
        self.tiles.iter().copied().map(look_near).collect()
    }
}

/// Measured from the tile's exact middle in half pixels, because the middle may lie between pixels.
fn squared_distance(tile: &Object, pixel: usize) -> usize {
    let middle_x = 2 * tile.x + tile.width - 1;
    let middle_y = 2 * tile.y + tile.height - 1;
    middle_x.abs_diff(pixel % SIDE * 2).pow(2) + middle_y.abs_diff(pixel / SIDE * 2).pow(2)
}

#[cfg(test)]
mod tests {
    use super::Board;
    use crate::games::{Frame, find_objects};

    #[test]
    fn twenty_tiles_with_two_kinds_of_mark_have_four_colourings() {
        // Two rows of ten tiles. Each tile has a dot below it, and every third dot has another
        // colour.
        let frame = Frame::from_fn(|pixel| match (pixel % 64, pixel / 64) {
            (x @ ..60, 0..=3 | 10..=13) if x % 6 < 4 => 9,
            (x @ ..60, 5 | 15) if x % 6 == 1 => 2 + u8::from(x / 6 % 3 == 0),
            _ => 0,
        });
        let objects = find_objects(&frame, |pixel| frame.pixels()[pixel] == 0);
        let (tiles, fixed) = objects.iter().partition(|object| object.colour == 9);

        let goals = Board { tiles, fixed, cycle: &[8, 9] }.mark_goals();

        let colouring = |others: u8, every_third: u8| -> Vec<u8> {
            (0..20).map(|tile| if tile % 10 % 3 == 0 { every_third } else { others }).collect()
        };
        let found: Vec<_> = goals.into_iter().map(|goal| goal.colours).collect();
        assert_eq!(found, [colouring(8, 8), colouring(9, 8), colouring(8, 9), colouring(9, 9)]);
    }
}
