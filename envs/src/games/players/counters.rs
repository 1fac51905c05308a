//! Finds the pixels that count actions or time. With them, no state would ever recur.
//!
//! A bar shows itself by ticks: a few pixels that go from one colour to another, next to those of
//! the tick before. A clock is pixels that change at every step, whatever is done.

use std::collections::{BTreeSet, HashMap};

use crate::games::{Action, Frame, Object, PIXELS, SIDE, regions};

/// Across a bar, and along it.
const THICKEST_TICK: usize = 4;
const LONGEST_TICK: usize = 12;
/// Between the ticks of a dashed bar.
const WIDEST_GAP: usize = 2;
/// So near the edge two ticks make a bar. Further in, they could be a trail that is drawn.
const MARGIN: usize = 4;
const TICKS_FURTHER_IN: usize = 6;
/// Steps in a row at which a pixel of a clock has changed.
const CLOCK_STEPS: u8 = 40;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Line {
    is_row: bool,
    place: usize,
}

struct Chain {
    /// Where the last tick was along its line.
    first: usize,
    last: usize,
    ticks: usize,
    actions: BTreeSet<Action>,
}

pub(crate) struct Counters {
    pub(crate) mask: Vec<bool>,
    /// By a line, and the colours before and after a tick.
    chains: HashMap<(Line, u8, u8), Chain>,
    streaks: Vec<u8>,
}

impl Line {
    fn pixel(self, along: usize) -> usize {
        if self.is_row { SIDE * self.place + along } else { SIDE * along + self.place }
    }

    fn is_near_edge(self) -> bool {
        !(MARGIN..SIDE - MARGIN).contains(&self.place)
    }
}

impl Counters {
    pub(crate) fn new() -> Self {
        Self { mask: vec![false; PIXELS], chains: HashMap::new(), streaks: vec![0; PIXELS] }
    }

    /// Takes a step within a level that is no reset. True if the mask has grown.
    pub(crate) fn learn(&mut self, before: &Frame, action: Action, after: &Frame) -> bool {
        let (old, new) = (before.pixels(), after.pixels());
        let change = |at: usize| (old[at] != new[at] && !self.mask[at]).then(|| (old[at], new[at]));
        let mut found = Vec::new();
        for ((from, to), pixels) in regions(change) {
            let Object { x, y, width, height, .. } = Object::new(to, pixels);
            let rows = (y..y + height).map(|place| (Line { is_row: true, place }, x, width));
            let columns = (x..x + width).map(|place| (Line { is_row: false, place }, y, height));
            for (line, first, length) in rows.chain(columns) {
                // A piece gives back the colour that it takes, in the same step or when it leaves.
                self.chains.remove(&(line, to, from));
                if length > LONGEST_TICK || width * height / length > THICKEST_TICK {
                    continue;
                }
                let is_undone =
                    |along| (old[line.pixel(along)], new[line.pixel(along)]) == (to, from);
                if !(0..SIDE).any(is_undone) && self.tick((line, from, to), first, length, action) {
                    let is_bar = |at: &usize| line.is_near_edge() || [from, to].contains(&new[*at]);
                    let pixel = |along| line.pixel(along);
                    found.extend((first..SIDE).map(pixel).take_while(is_bar));
                    found.extend((0..first).rev().map(pixel).take_while(is_bar));
                }
            }
        }
        for (at, streak) in self.streaks.iter_mut().enumerate() {
            *streak = if old[at] == new[at] || self.mask[at] { 0 } else { *streak + 1 };
            found.extend((*streak == CLOCK_STEPS).then_some(at));
        }
        found.iter().for_each(|&at| self.mask[at] = true);
        !found.is_empty()
    }

    /// The frame with its counters in one colour.
    pub(crate) fn hide(&self, frame: &Frame) -> Frame {
        Frame::from_fn(|at| if self.mask[at] { 0 } else { frame.pixels()[at] })
    }

    /// True once the line has had enough ticks to be a bar.
    fn tick(&mut self, key: (Line, u8, u8), first: usize, length: usize, action: Action) -> bool {
        let last = first + length - 1;
        let follows = |end: usize, start: usize| (end + 1..=end + 1 + WIDEST_GAP).contains(&start);
        let earlier = self.chains.remove(&key);
        let earlier =
            earlier.filter(|chain| follows(chain.last, first) || follows(last, chain.first));
        let (ticks, mut actions) =
            earlier.map_or((1, BTreeSet::new()), |c| (c.ticks + 1, c.actions));
        actions.insert(action);
        let is_bar = match key.0.is_near_edge() {
            true => ticks >= 2,
            false => ticks >= TICKS_FURTHER_IN && actions.len() >= 3,
        };
        self.chains.insert(key, Chain { first, last, ticks, actions });
        is_bar
    }
}

#[cfg(test)]
mod tests {
    use crate::games::{Action, Frame};

    use super::Counters;

    fn masked(frame_at: impl Fn(usize, usize) -> u8) -> Vec<usize> {
        let (mut counters, frame) =
            (Counters::new(), |step| Frame::from_fn(|at| frame_at(step, at)));
        for step in 0..50 {
            counters.learn(&frame(step), Action::KEYS[step % 4], &frame(step + 1));
        }
        (0..4096).filter(|&at| counters.mask[at]).collect()
    }

    #[test]
    fn bars_and_clocks_are_masked_and_a_piece_that_walks_along_the_edge_is_not() {
        let slow_bar = |step, at: usize| u8::from(at >= 4032 && at - 4032 < step / 3);
        assert_eq!(masked(slow_bar), Vec::from_iter(4032..4096));
        let inner_bar = |step, at: usize| match at.checked_sub(64 * 30 + 5).filter(|x| *x < 55) {
            Some(x) => 1 + u8::from(x < step),
            None => 0,
        };
        assert_eq!(masked(inner_bar), Vec::from_iter(64 * 30 + 5..64 * 30 + 60));
        assert_eq!(masked(|step, at| u8::from(at == 777 && step % 2 == 0)), [777]);
        assert_eq!(masked(|step, at| u8::from(at == step)), [0; 0]);
        let zigzag = |step: usize, at| u8::from(at == step / 3 + [0, 64, 65][step % 3]);
        assert_eq!(masked(zigzag), [0; 0]);
    }
}
