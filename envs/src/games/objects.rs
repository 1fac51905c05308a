//! Connected components of a frame, and those that have moved between two frames.

use std::collections::HashSet;

use crate::games::frame::{Frame, PIXELS, SIDE};

/// Above this area a component is a floor or a wall. Its holes are other things, and no part of
/// its shape.
const LARGEST_SHAPE: usize = PIXELS / 8;
const MOST_LANDMARKS_OF_A_COLOUR: usize = 4;

/// Pixels of one colour that are joined by their sides.
#[derive(Clone, Debug)]
pub struct Object {
    pub colour: u8,
    /// Indices, in order.
    pub pixels: Vec<usize>,
    pub x: usize,
    pub y: usize,
    pub width: usize,
    pub height: usize,
    /// The same for objects that differ only in their place.
    pub kind: u64,
}

impl Object {
    /// `pixels` are at least one, in order.
    pub fn new(colour: u8, pixels: Vec<usize>) -> Self {
        let columns = || pixels.iter().map(|index| index % SIDE);
        let (x, y) = (columns().min().unwrap_or(0), pixels[0] / SIDE);
        let width = columns().max().unwrap_or(0) + 1 - x;
        let height = pixels[pixels.len() - 1] / SIDE + 1 - y;
        let shape = pixels.iter().filter(|_| pixels.len() <= LARGEST_SHAPE);
        let parts = [colour.into(), width, height, pixels.len()]
            .into_iter()
            .chain(shape.map(|index| index - SIDE * y - x));
        // FNV-1a
        let mix = |hash: u64, part: usize| (hash ^ part as u64).wrapping_mul(0x100_0000_01b3);
        Self { colour, x, y, width, height, kind: parts.fold(0xcbf2_9ce4_8422_2325, mix), pixels }
    }

    /// The index of its pixel that is nearest to the middle of its box.
    pub fn centre(&self) -> usize {
        let (x, y) = (self.x + self.width / 2, self.y + self.height / 2);
        let distance = |index: &&usize| (*index % SIDE).abs_diff(x) + (*index / SIDE).abs_diff(y);
        *self.pixels.iter().min_by_key(distance).unwrap_or(&0)
    }
}

/// The groups of pixels that have the same label and are joined by their sides, in reading order.
pub fn regions<T: PartialEq>(label: impl Fn(usize) -> Option<T>) -> Vec<(T, Vec<usize>)> {
    let (mut seen, mut found) = ([false; PIXELS], Vec::new());
    for first in 0..PIXELS {
        let Some(own) = label(first).filter(|_| !seen[first]) else { continue };
        let (mut pixels, mut done) = (vec![first], 0);
        seen[first] = true;
        while let Some(&index) = pixels.get(done) {
            let (x, y) = (index % SIDE, index / SIDE);
            let sides = [(x > 0, -1), (x < SIDE - 1, 1), (y > 0, -64), (y < SIDE - 1, 64)];
            for (_, step) in sides.into_iter().filter(|(is_inside, _)| *is_inside) {
                let next = index.wrapping_add_signed(step);
                if !seen[next] && label(next).as_ref() == Some(&own) {
                    seen[next] = true;
                    pixels.push(next);
                }
            }
            done += 1;
        }
        pixels.sort_unstable();
        found.push((own, pixels));
    }
    found
}

/// Every pixel is in one, unless it `is_ignored`.
pub fn find_objects(frame: &Frame, is_ignored: impl Fn(usize) -> bool) -> Vec<Object> {
    let found = regions(|index| (!is_ignored(index)).then(|| frame.pixels()[index]));
    found.into_iter().map(|(colour, pixels)| Object::new(colour, pixels)).collect()
}

/// Those that stand out: their colour has few objects, and covers little of the board. The frame
/// around a board is none.
pub fn landmarks(objects: &[Object]) -> impl Iterator<Item = &Object> {
    let mut totals = [(0, 0); 16];
    for object in objects {
        let (count, area) = &mut totals[usize::from(object.colour)];
        (*count, *area) = (*count + 1, *area + object.pixels.len());
    }
    objects.iter().filter(move |object| {
        let (count, area) = totals[usize::from(object.colour)];
        count <= MOST_LANDMARKS_OF_A_COLOUR
            && area <= LARGEST_SHAPE
            && object.width.max(object.height) < SIDE
    })
}

/// Each object that has left its place, with the nearest of its kind that is in a new place.
pub fn moves<'a>(before: &'a [Object], after: &'a [Object]) -> Vec<(&'a Object, &'a Object)> {
    let only_in = |own: &'a [Object], other: &[Object]| -> Vec<&'a Object> {
        let places: HashSet<_> = other.iter().map(|each| (each.kind, each.x, each.y)).collect();
        let is_new = |each: &&Object| !places.contains(&(each.kind, each.x, each.y));
        own.iter().filter(|each| each.pixels.len() <= LARGEST_SHAPE).filter(is_new).collect()
    };
    let mut arrivals = only_in(after, before);
    let pair = |from: &'a Object| {
        let alike = arrivals.iter().enumerate().filter(|(_, to)| to.kind == from.kind);
        let (place, _) =
            alike.min_by_key(|(_, to)| to.x.abs_diff(from.x) + to.y.abs_diff(from.y))?;
        Some((from, arrivals.remove(place)))
    };
    only_in(before, after).into_iter().filter_map(pair).collect()
}
