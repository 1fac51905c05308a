//! Finds the pixels that count actions or time, so that the explorer can ignore them. Otherwise no
//! state would ever look like an earlier one.
//!
//! There are two kinds of counter. A progress bar advances in ticks: a few pixels change from one
//! colour to another, next to the pixels of the previous tick. A clock is a set of pixels that
//! change at every step, whatever the action.

use std::collections::{BTreeSet, HashMap};

use crate::games::{Action, Frame, Object, PIXELS, SIDE, regions};

/// The largest size of a tick across its bar, in pixels.
const MAX_TICK_THICKNESS: usize = 4;
/// The largest size of a tick along its bar, in pixels.
const MAX_TICK_LENGTH: usize = 12;
/// The widest gap between the ticks of a dashed bar, in pixels.
const MAX_TICK_GAP: usize = 2;
/// Within this many pixels of the frame's edge, a few ticks are enough to identify a bar.
const EDGE_MARGIN: usize = 4;
const MIN_TICKS_NEAR_EDGE: usize = 2;
/// Further in, ticks could be a trail that the player draws, so a bar needs more ticks, caused by
/// several different actions.
const MIN_TICKS_FURTHER_IN: usize = 6;
const MIN_ACTIONS_FURTHER_IN: usize = 3;
/// A pixel belongs to a clock once it has changed at this many consecutive steps.
const CLOCK_STEPS: u8 = 40;

/// A row or a column of the frame.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Line {
    is_row: bool,
    /// A row's y, or a column's x.
    coordinate: usize,
}

/// A possible bar: a line on which one colour is being replaced by another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Bar {
    line: Line,
    old_colour: u8,
    new_colour: u8,
}

/// The positions along a line that one change has covered, from `first` to `last` inclusive.
#[derive(Clone, Copy)]
struct Tick {
    first: usize,
    last: usize,
}

/// A series of ticks, each next to the one before.
struct TickChain {
    latest: Tick,
    count: usize,
    /// The actions that caused the ticks.
    actions: BTreeSet<Action>,
}

pub(crate) struct Counters {
    /// Whether each pixel belongs to a counter.
    pub(crate) mask: Vec<bool>,
    chains: HashMap<Bar, TickChain>,
    /// For each pixel, the number of consecutive steps at which it has changed.
    change_streaks: Vec<u8>,
}

impl Line {
    /// The index of the pixel at a position along this line.
    fn pixel(self, position: usize) -> usize {
        if self.is_row {
            SIDE * self.coordinate + position
        } else {
            SIDE * position + self.coordinate
        }
    }

    fn is_near_edge(self) -> bool {
        !(EDGE_MARGIN..SIDE - EDGE_MARGIN).contains(&self.coordinate)
    }
}

impl Bar {
    fn reversed(self) -> Self {
        Self { line: self.line, old_colour: self.new_colour, new_colour: self.old_colour }
    }

    /// Whether any pixel of the line went from the old colour to the new colour in this step.
    fn has_advanced(self, before: &Frame, after: &Frame) -> bool {
        (0..SIDE).map(|position| self.line.pixel(position)).any(|pixel| {
            before.pixels()[pixel] == self.old_colour && after.pixels()[pixel] == self.new_colour
        })
    }

    /// The bar's pixels. Near the edge they are the whole line. Further in, they reach from the
    /// tick in both directions, as far as the line has the bar's two colours.
    fn pixels(self, tick: Tick, frame: &Frame) -> Vec<usize> {
        let colours = [self.old_colour, self.new_colour];
        let is_in_bar =
            |pixel: &usize| self.line.is_near_edge() || colours.contains(&frame.pixels()[*pixel]);
        let pixel_at = |position| self.line.pixel(position);
        let ahead = (tick.first..SIDE).map(pixel_at).take_while(is_in_bar);
        let behind = (0..tick.first).rev().map(pixel_at).take_while(is_in_bar);
        ahead.chain(behind).collect()
    }
}

impl Tick {
    fn length(self) -> usize {
        self.last + 1 - self.first
    }

    fn comes_just_after(self, other: Self) -> bool {
        (other.last + 1..=other.last + 1 + MAX_TICK_GAP).contains(&self.first)
    }

    fn is_next_to(self, other: Self) -> bool {
        self.comes_just_after(other) || other.comes_just_after(self)
    }
}

/// Each row and column that crosses a patch's bounding box, with the part of it that the box
/// covers.
fn lines_through(patch: &Object) -> impl Iterator<Item = (Line, Tick)> {
    let xs = Tick { first: patch.x, last: patch.x + patch.width - 1 };
    let ys = Tick { first: patch.y, last: patch.y + patch.height - 1 };
    let rows = (ys.first..=ys.last).map(move |y| (Line { is_row: true, coordinate: y }, xs));
    let columns = (xs.first..=xs.last).map(move |x| (Line { is_row: false, coordinate: x }, ys));
    rows.chain(columns)
}

impl Counters {
    pub(crate) fn new() -> Self {
        Self { mask: vec![false; PIXELS], chains: HashMap::new(), change_streaks: vec![0; PIXELS] }
    }

    /// Learns from a step that stays within a level and is not a reset. Returns whether the step
    /// has revealed a counter.
    pub(crate) fn learn(&mut self, before: &Frame, action: Action, after: &Frame) -> bool {
        let mut counter_pixels = self.track_bars(before, action, after);
        counter_pixels.extend(self.track_clocks(before, after));
        for &pixel in &counter_pixels {
            self.mask[pixel] = true;
        }
        !counter_pixels.is_empty()
    }

    /// A copy of the frame in which all counters have the colour 0.
    pub(crate) fn hide(&self, frame: &Frame) -> Frame {
        Frame::from_fn(|pixel| if self.mask[pixel] { 0 } else { frame.pixels()[pixel] })
    }

    /// Records a step's ticks, and returns the pixels of the bars that they reveal.
    fn track_bars(&mut self, before: &Frame, action: Action, after: &Frame) -> Vec<usize> {
        let changed_patches = regions(|pixel| {
            let old = before.pixels()[pixel];
            let new = after.pixels()[pixel];
            (old != new && !self.mask[pixel]).then_some((old, new))
        });

        let mut bar_pixels = Vec::new();
        for ((old_colour, new_colour), pixels) in changed_patches {
            let patch = Object::new(new_colour, pixels);
            for (line, tick) in lines_through(&patch) {
                let bar = Bar { line, old_colour, new_colour };
                // A moving piece also looks like a tick. Unlike a bar, it restores the colour that
                // it has covered, either in the same step or when it leaves the line.
                self.chains.remove(&bar.reversed());

                let thickness = patch.width * patch.height / tick.length();
                let is_tick = tick.length() <= MAX_TICK_LENGTH
                    && thickness <= MAX_TICK_THICKNESS
                    && !bar.reversed().has_advanced(before, after);
                if is_tick && self.record_tick(bar, tick, action) {
                    bar_pixels.extend(bar.pixels(tick, after));
                }
            }
        }
        bar_pixels
    }

    /// Extends the bar's chain of ticks, or starts a new chain. Returns whether the chain is long
    /// enough to identify a bar.
    fn record_tick(&mut self, bar: Bar, tick: Tick, action: Action) -> bool {
        let mut chain = match self.chains.remove(&bar) {
            Some(chain) if tick.is_next_to(chain.latest) => chain,
            _ => TickChain { latest: tick, count: 0, actions: BTreeSet::new() },
        };
        chain.latest = tick;
        chain.count += 1;
        chain.actions.insert(action);

        let is_bar = if bar.line.is_near_edge() {
            chain.count >= MIN_TICKS_NEAR_EDGE
        } else {
            chain.count >= MIN_TICKS_FURTHER_IN && chain.actions.len() >= MIN_ACTIONS_FURTHER_IN
        };
        self.chains.insert(bar, chain);
        is_bar
    }

    /// Updates each pixel's streak of changes, and returns the pixels that have proved to be a
    /// clock.
    fn track_clocks(&mut self, before: &Frame, after: &Frame) -> Vec<usize> {
        let mut clock_pixels = Vec::new();
        for (pixel, streak) in self.change_streaks.iter_mut().enumerate() {
            let has_changed = before.pixels()[pixel] != after.pixels()[pixel];
            *streak = if has_changed && !self.mask[pixel] { *streak + 1 } else { 0 };
            if *streak == CLOCK_STEPS {
                clock_pixels.push(pixel);
            }
        }
        clock_pixels
    }
}

#[cfg(test)]
mod tests {
    use super::Counters;
    use crate::games::{Action, Frame};

    /// The pixels that are masked after 50 steps. `colour` takes a step and a pixel's index.
    fn masked_pixels(colour: impl Fn(usize, usize) -> u8) -> Vec<usize> {
        let frame_at = |step| Frame::from_fn(|pixel| colour(step, pixel));
        let mut counters = Counters::new();
        for step in 0..50 {
            counters.learn(&frame_at(step), Action::KEYS[step % 4], &frame_at(step + 1));
        }
        (0..4096).filter(|&pixel| counters.mask[pixel]).collect()
    }

    #[test]
    fn a_slow_bar_at_the_edge_masks_its_whole_row() {
        let slow_bar = |step, pixel: usize| u8::from(pixel >= 4032 && pixel - 4032 < step / 3);
        assert_eq!(masked_pixels(slow_bar), Vec::from_iter(4032..4096));
    }

    #[test]
    fn a_bar_further_in_masks_only_its_own_pixels() {
        let bar = 64 * 30 + 5..64 * 30 + 60;
        let inner_bar = |step, pixel: usize| {
            if bar.contains(&pixel) { 1 + u8::from(pixel - bar.start < step) } else { 0 }
        };
        assert_eq!(masked_pixels(inner_bar), Vec::from_iter(bar.clone()));
    }

    #[test]
    fn a_pixel_that_changes_at_every_step_is_masked() {
        let clock = |step, pixel| u8::from(pixel == 777 && step % 2 == 0);
        assert_eq!(masked_pixels(clock), [777]);
    }

    #[test]
    fn a_piece_that_walks_along_the_edge_is_not_masked() {
        let straight = |step, pixel| u8::from(pixel == step);
        assert!(masked_pixels(straight).is_empty());

        let zigzag = |step: usize, pixel| u8::from(pixel == step / 3 + [0, 64, 65][step % 3]);
        assert!(masked_pixels(zigzag).is_empty());
    }
}
