//! Finds the objects (connected components) of a frame, and those that moved between two frames.

use std::collections::HashSet;

use crate::games::frame::{Frame, PIXELS, SIDE};

/// An object with more pixels than this is a floor or a wall. Its exact shape is ignored, so that it
/// keeps its `kind` while other objects move across it.
const MAX_SHAPE_AREA: usize = PIXELS / 8;
const MAX_LANDMARKS_PER_COLOUR: usize = 4;
/// A colour with more pixels than this is part of the background, and has no landmarks.
const MAX_LANDMARK_COLOUR_AREA: usize = PIXELS / 8;

/// Pixels of one colour that are joined by their sides.
#[derive(Clone, Debug)]
pub struct Object {
    pub colour: u8,
    /// The pixels' indices, in ascending order.
    pub pixels: Vec<usize>,
    /// The left edge of the bounding box.
    pub x: usize,
    /// The top edge of the bounding box.
    pub y: usize,
    pub width: usize,
    pub height: usize,
    /// A hash of the colour and shape. Objects that differ only in position have the same kind.
    pub kind: u64,
}

impl Object {
    /// `pixels` must be in ascending order, and not empty.
    pub fn new(colour: u8, pixels: Vec<usize>) -> Self {
        let columns = || pixels.iter().map(|index| index % SIDE);
        let x = columns().min().unwrap_or(0);
        let y = pixels[0] / SIDE;
        let width = columns().max().unwrap_or(0) + 1 - x;
        let height = pixels[pixels.len() - 1] / SIDE + 1 - y;

        let shape = if pixels.len() <= MAX_SHAPE_AREA { &pixels[..] } else { &[] };
        let offsets = shape.iter().map(|index| index - SIDE * y - x);
        let kind = fnv1a([colour.into(), width, height, pixels.len()].into_iter().chain(offsets));
        Self { colour, pixels, x, y, width, height, kind }
    }

    /// The index of the object's pixel that is nearest to the middle of its bounding box.
    pub fn centre(&self) -> usize {
        let middle_x = self.x + self.width / 2;
        let middle_y = self.y + self.height / 2;
        let distance =
            |index: usize| (index % SIDE).abs_diff(middle_x) + (index / SIDE).abs_diff(middle_y);
        self.pixels.iter().copied().min_by_key(|&index| distance(index)).unwrap_or(0)
    }
}

/// The FNV-1a hash, taken over whole numbers instead of bytes.
fn fnv1a(numbers: impl Iterator<Item = usize>) -> u64 {
    const OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const PRIME: u64 = 0x100_0000_01b3;
    numbers.fold(OFFSET_BASIS, |hash, number| (hash ^ number as u64).wrapping_mul(PRIME))
}

/// Groups the pixels that have the same label and are joined by their sides. Returns each region's
/// label and sorted pixels, in reading order. A pixel without a label belongs to no region.
pub fn regions<T: PartialEq>(label_of: impl Fn(usize) -> Option<T>) -> Vec<(T, Vec<usize>)> {
    let mut is_visited = [false; PIXELS];
    let mut regions = Vec::new();
    for first in 0..PIXELS {
        if is_visited[first] {
            continue;
        }
        let Some(label) = label_of(first) else { continue };

        // A breadth-first flood fill, in which `pixels` is also the queue.
        let mut pixels = vec![first];
        let mut expanded = 0;
        is_visited[first] = true;
        while let Some(&index) = pixels.get(expanded) {
            for neighbour in neighbours(index) {
                if !is_visited[neighbour] && label_of(neighbour).as_ref() == Some(&label) {
                    is_visited[neighbour] = true;
                    pixels.push(neighbour);
                }
            }
            expanded += 1;
        }

        pixels.sort_unstable();
        regions.push((label, pixels));
    }
    regions
}

/// The pixels that share a side with the pixel at `index`.
fn neighbours(index: usize) -> impl Iterator<Item = usize> {
    let x = index % SIDE;
    let y = index / SIDE;
    let left = (x > 0).then(|| index - 1);
    let right = (x < SIDE - 1).then_some(index + 1);
    let above = (y > 0).then(|| index - SIDE);
    let below = (y < SIDE - 1).then_some(index + SIDE);
    [left, right, above, below].into_iter().flatten()
}

/// Splits a frame into objects. Every pixel belongs to exactly one object, unless it `is_ignored`.
pub fn find_objects(frame: &Frame, is_ignored: impl Fn(usize) -> bool) -> Vec<Object> {
    let regions = regions(|index| (!is_ignored(index)).then(|| frame.pixels()[index]));
    regions.into_iter().map(|(colour, pixels)| Object::new(colour, pixels)).collect()
}

/// The objects that stand out, because their colour has few objects and covers little of the board.
/// An object that spans the frame's width or height, such as a border, is not a landmark.
pub fn landmarks(objects: &[Object]) -> impl Iterator<Item = &Object> {
    let mut count_by_colour = [0; 16];
    let mut area_by_colour = [0; 16];
    for object in objects {
        let colour = usize::from(object.colour);
        count_by_colour[colour] += 1;
        area_by_colour[colour] += object.pixels.len();
    }

    objects.iter().filter(move |object| {
        let colour = usize::from(object.colour);
        count_by_colour[colour] <= MAX_LANDMARKS_PER_COLOUR
            && area_by_colour[colour] <= MAX_LANDMARK_COLOUR_AREA
            && object.width.max(object.height) < SIDE
    })
}

/// Pairs each object that has left its position with the nearest object of the same kind that has
/// appeared in a new position.
pub fn moves<'a>(before: &'a [Object], after: &'a [Object]) -> Vec<(&'a Object, &'a Object)> {
    let departures = only_in(before, after);
    let mut arrivals = only_in(after, before);
    let mut pairs = Vec::new();
    for from in departures {
        let same_kind = arrivals.iter().enumerate().filter(|(_, to)| to.kind == from.kind);
        let nearest = same_kind.min_by_key(|(_, to)| to.x.abs_diff(from.x) + to.y.abs_diff(from.y));
        if let Some((index, _)) = nearest {
            pairs.push((from, arrivals.remove(index)));
        }
    }
    pairs
}

/// The `objects` that `others` does not have at the same position, except floors and walls.
fn only_in<'a>(objects: &'a [Object], others: &[Object]) -> Vec<&'a Object> {
    let placement = |object: &Object| (object.kind, object.x, object.y);
    let other_placements: HashSet<_> = others.iter().map(placement).collect();
    objects
        .iter()
        .filter(|object| object.pixels.len() <= MAX_SHAPE_AREA)
        .filter(|object| !other_placements.contains(&placement(object)))
        .collect()
}
