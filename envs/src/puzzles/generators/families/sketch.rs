//! Random inputs for the rules that need something to work on.

use std::ops::RangeInclusive;

use arc_data::puzzles::Grid;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::rules::{Cell, neighbours, repaint};

/// How often a free place is looked for, before a shape is left out.
const TRIES: usize = 20;

/// A black grid that is being drawn on.
pub(crate) struct Sketch {
    grid: Grid,
    /// In random order, without black and the puzzle's ink.
    colours: Vec<u8>,
    random: ChaCha8Rng,
}

impl Sketch {
    pub(crate) fn new(height: usize, width: usize, ink: u8, random: &mut ChaCha8Rng) -> Self {
        let mut colours: Vec<u8> = (1..10).filter(|&colour| colour != ink).collect();
        colours.shuffle(random);
        let grid = Grid::from_fn(height, width, |_, _| 0);
        Self { grid, colours, random: ChaCha8Rng::from_rng(random) }
    }

    /// Loose cells in three colours.
    pub(super) fn specks(mut self) -> Grid {
        self.noise(self.size(), 0.3, 3)
    }

    /// Up to nine cells of one colour.
    pub(super) fn few_cells(mut self) -> Grid {
        let mut cells = rectangle(self.size());
        cells.shuffle(&mut self.random);
        cells.truncate(self.between(1..=9));
        self.paint(&cells, self.colours[0]);
        self.grid
    }

    /// Three colours, and no black.
    pub(super) fn mosaic(mut self) -> Grid {
        self.noise(self.size(), 1.0, 3)
    }

    /// Small enough to be tiled with itself.
    pub(super) fn motif(mut self) -> Grid {
        let (height, width) = self.size();
        self.noise((height.min(3), width.min(3)), 0.6, 2)
    }

    /// A pattern that is symmetric from left to right, with some cells of either side missing.
    pub(super) fn lopsided(mut self) -> Grid {
        let (height, width) = self.size();
        let all = self.noise((height, width), 0.6, 3);
        repaint(&all, |r, c| {
            if self.random.random_bool(0.7) { all.at(r, c.min(width - 1 - c)) } else { 0 }
        })
    }

    pub(super) fn patch(mut self) -> Grid {
        let size = (self.between(2..=3), self.between(2..=4));
        let (pattern, (top, left)) = (self.noise(size, 0.75, 2), self.corner(size));
        for (r, c) in rectangle(size) {
            self.paint(&[(top + r, left + c)], pattern.at(r, c));
        }
        self.grid
    }

    /// Up to five irregular objects that do not touch.
    pub(super) fn blobs(mut self) -> Grid {
        self.scatter(2..=5, Self::blob);
        self.grid
    }

    pub(super) fn noisy_blobs(mut self) -> Grid {
        self.scatter(1..=2, Self::blob);
        self.with_dots()
    }

    pub(super) fn blocks(mut self) -> Grid {
        self.scatter(1..=3, |own| rectangle((own.between(3..=5), own.between(3..=5))));
        self.with_dots()
    }

    /// The borders of rectangles, some of them with a gap.
    pub(super) fn frames(mut self) -> Grid {
        self.scatter(1..=4, |own| {
            let (height, width) = (own.between(3..=5), own.between(3..=5));
            let mut cells = rectangle((height, width));
            cells.retain(|&(r, c)| r % (height - 1) == 0 || c % (width - 1) == 0);
            if own.random.random_bool(0.3) {
                cells.remove(own.between(0..=cells.len() - 1));
            }
            cells
        });
        self.with_dots()
    }

    /// Rows with two dots, which mostly have the same colour.
    pub(super) fn dot_pairs(mut self) -> Grid {
        let (height, width) = self.size();
        for row in 0..height {
            if self.random.random_bool(0.5) {
                let left = self.between(0..=width - 3);
                let right = self.between(left + 2..=width - 1);
                let other = usize::from(self.random.random_bool(0.25));
                self.colours.rotate_left(1);
                self.paint(&[(row, left)], self.colours[0]);
                self.paint(&[(row, right)], self.colours[other]);
            }
        }
        self.grid
    }

    /// A pattern that is symmetric both ways, with a black patch across each middle line, so that
    /// neither mirror alone repairs it.
    pub(super) fn damaged(mut self) -> Grid {
        let (height, width) = self.size();
        let all = self.noise((height, width), 1.0, 3);
        self.grid = repaint(&all, |r, c| all.at(r.min(height - 1 - r), c.min(width - 1 - c)));
        let across = |side: usize| ((side - 1) / 2, 2 + side % 2);
        let ((left, wide), (top, tall)) = (across(width), across(height));
        let (row, column) = (self.between(0..=height - 2), self.between(0..=width - 2));
        self.paint(&moved(&rectangle((2, wide)), (row, left)), 0);
        self.paint(&moved(&rectangle((tall, 2)), (top, column)), 0);
        self.grid
    }

    /// Lone cells also keep scenes of a few plain shapes from repeating by chance.
    fn with_dots(mut self) -> Grid {
        self.scatter(3..=6, |_| vec![(0, 0)]);
        self.grid
    }

    fn size(&self) -> Cell {
        (self.grid.height(), self.grid.width())
    }

    fn between(&mut self, range: RangeInclusive<usize>) -> usize {
        self.random.random_range(range)
    }

    /// Where something of that size can start.
    fn corner(&mut self, (height, width): Cell) -> Cell {
        (self.between(0..=self.grid.height() - height), self.between(0..=self.grid.width() - width))
    }

    fn noise(&mut self, (height, width): Cell, density: f64, colours: usize) -> Grid {
        Grid::from_fn(height, width, |_, _| {
            let colour = self.colours[self.random.random_range(0..colours)];
            if self.random.random_bool(density) { colour } else { 0 }
        })
    }

    fn paint(&mut self, cells: &[Cell], colour: u8) {
        let old = &self.grid;
        self.grid =
            repaint(old, |r, c| if cells.contains(&(r, c)) { colour } else { old.at(r, c) });
    }

    /// Two to seven joined cells within three rows and columns.
    fn blob(&mut self) -> Vec<Cell> {
        let (size, mut cells) = (self.between(2..=7), vec![(1, 1)]);
        while cells.len() < size {
            let (r, c) = (self.between(0..=2), self.between(0..=2));
            let joins = |&(row, column): &Cell| row.abs_diff(r) + column.abs_diff(c) == 1;
            if cells.iter().any(joins) && !cells.contains(&(r, c)) {
                cells.push((r, c));
            }
        }
        cells
    }

    /// Draws shapes, each in the next colour, where they touch nothing.
    fn scatter(&mut self, count: RangeInclusive<usize>, shape: fn(&mut Self) -> Vec<Cell>) {
        for _ in 0..self.between(count) {
            let cells = shape(self);
            let size = cells.iter().fold((0, 0), |(h, w), (r, c)| (h.max(r + 1), w.max(c + 1)));
            let place = (0..TRIES).find_map(|_| {
                let cells = moved(&cells, self.corner(size));
                let around = |&cell: &Cell| neighbours(&self.grid, cell, true).chain([cell]);
                let is_free = cells.iter().flat_map(around).all(|(r, c)| self.grid.at(r, c) == 0);
                is_free.then_some(cells)
            });
            self.colours.rotate_left(1);
            self.paint(&place.unwrap_or_default(), self.colours[0]);
        }
    }
}

fn rectangle((height, width): Cell) -> Vec<Cell> {
    (0..height * width).map(|at| (at / width, at % width)).collect()
}

fn moved(cells: &[Cell], (down, right): Cell) -> Vec<Cell> {
    cells.iter().map(|(r, c)| (r + down, c + right)).collect()
}
