//! Draws random inputs for the rules that need particular things to work on, such as objects or
//! frames.

use std::ops::RangeInclusive;

use arc_data::puzzles::Grid;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::rules::{BLACK, Cell, neighbours, paint, repaint};

/// How many random positions are tried for a shape before the shape is left out.
const PLACEMENT_TRIES: usize = 20;

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) height: usize,
    pub(crate) width: usize,
}

/// A grid that starts out black and is being drawn on.
pub(crate) struct Sketch {
    grid: Grid,
    /// The colours to draw with, in random order. Black and the puzzle's ink are left out.
    colours: Vec<u8>,
    rng: ChaCha8Rng,
}

impl Sketch {
    pub(crate) fn new(size: Size, ink: u8, rng: &mut ChaCha8Rng) -> Self {
        let mut colours: Vec<u8> = (1..10).filter(|&colour| colour != ink).collect();
        colours.shuffle(rng);
        let grid = Grid::from_fn(size.height, size.width, |_, _| BLACK);
        Self { grid, colours, rng: ChaCha8Rng::from_rng(rng) }
    }

    /// Scattered cells in three colours.
    pub(super) fn specks(mut self) -> Grid {
        self.noise(self.size(), 0.3, 3)
    }

    /// Up to nine cells of one colour.
    pub(super) fn few_cells(mut self) -> Grid {
        let mut cells = rectangle(self.size());
        cells.shuffle(&mut self.rng);
        cells.truncate(self.between(1..=9));
        self.paint(&cells, self.colours[0]);
        self.grid
    }

    /// Noise in three colours, with no black.
    pub(super) fn mosaic(mut self) -> Grid {
        self.noise(self.size(), 1.0, 3)
    }

    /// A pattern that is small enough to be tiled with itself.
    pub(super) fn motif(mut self) -> Grid {
        let Size { height, width } = self.size();
        self.noise(Size { height: height.min(3), width: width.min(3) }, 0.6, 2)
    }

    /// A pattern that is symmetric from left to right, except that some cells on each side are
    /// missing.
    pub(super) fn lopsided(mut self) -> Grid {
        let width = self.grid.width();
        let pattern = self.noise(self.size(), 0.6, 3);
        repaint(&pattern, |row, column| {
            let is_kept = self.rng.random_bool(0.7);
            if is_kept { pattern.at(row, column.min(width - 1 - column)) } else { BLACK }
        })
    }

    /// One small patch of noise at a random position.
    pub(super) fn patch(mut self) -> Grid {
        let size = self.random_size(2..=3, 2..=4);
        let pattern = self.noise(size, 0.75, 2);
        let (top, left) = self.random_corner(size);
        for (row, column) in rectangle(size) {
            self.paint(&[(top + row, left + column)], pattern.at(row, column));
        }
        self.grid
    }

    /// Up to five irregular objects that do not touch.
    pub(super) fn blobs(mut self) -> Grid {
        self.scatter(2..=5, Self::blob_shape);
        self.grid
    }

    /// One or two irregular objects among lone dots.
    pub(super) fn noisy_blobs(mut self) -> Grid {
        self.scatter(1..=2, Self::blob_shape);
        self.finish_with_dots()
    }

    /// Solid rectangles among lone dots.
    pub(super) fn blocks(mut self) -> Grid {
        self.scatter(1..=3, |sketch| rectangle(sketch.random_size(3..=5, 3..=5)));
        self.finish_with_dots()
    }

    /// The borders of rectangles, some of them with a gap, among lone dots.
    pub(super) fn frames(mut self) -> Grid {
        self.scatter(1..=4, Self::frame_shape);
        self.finish_with_dots()
    }

    /// About half of the rows have two dots, which usually have the same colour.
    pub(super) fn dot_pairs(mut self) -> Grid {
        let Size { height, width } = self.size();
        for row in 0..height {
            if self.rng.random_bool(0.5) {
                let left = self.between(0..=width - 3);
                let right = self.between(left + 2..=width - 1);
                let colours_differ = self.rng.random_bool(0.25);
                self.colours.rotate_left(1);
                self.paint(&[(row, left)], self.colours[0]);
                self.paint(&[(row, right)], self.colours[usize::from(colours_differ)]);
            }
        }
        self.grid
    }

    /// A pattern that is symmetric both ways, with a black patch across each middle line. Neither
    /// mirror image alone can therefore repair the pattern.
    pub(super) fn damaged(mut self) -> Grid {
        let Size { height, width } = self.size();
        let pattern = self.noise(self.size(), 1.0, 3);
        self.grid = repaint(&pattern, |row, column| {
            pattern.at(row.min(height - 1 - row), column.min(width - 1 - column))
        });

        let row = self.between(0..=height - 2);
        let across_vertical_line = rectangle(Size { height: 2, width: 2 + width % 2 });
        self.paint(&translated(&across_vertical_line, (row, (width - 1) / 2)), BLACK);

        let column = self.between(0..=width - 2);
        let across_horizontal_line = rectangle(Size { height: 2 + height % 2, width: 2 });
        self.paint(&translated(&across_horizontal_line, ((height - 1) / 2, column)), BLACK);
        self.grid
    }

    /// Adds lone dots, which also keep scenes of a few plain shapes from repeating by chance.
    fn finish_with_dots(mut self) -> Grid {
        self.scatter(3..=6, |_| vec![(0, 0)]);
        self.grid
    }

    fn size(&self) -> Size {
        Size { height: self.grid.height(), width: self.grid.width() }
    }

    fn between(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.random_range(range)
    }

    fn random_size(
        &mut self,
        heights: RangeInclusive<usize>,
        widths: RangeInclusive<usize>,
    ) -> Size {
        let height = self.between(heights);
        let width = self.between(widths);
        Size { height, width }
    }

    /// A top left corner at which a shape of this size fits into the grid.
    fn random_corner(&mut self, size: Size) -> Cell {
        let top = self.between(0..=self.grid.height() - size.height);
        let left = self.between(0..=self.grid.width() - size.width);
        (top, left)
    }

    /// A grid in which each cell is coloured with the probability `density`.
    fn noise(&mut self, size: Size, density: f64, colour_count: usize) -> Grid {
        Grid::from_fn(size.height, size.width, |_, _| {
            let colour = self.colours[self.rng.random_range(0..colour_count)];
            if self.rng.random_bool(density) { colour } else { BLACK }
        })
    }

    fn paint(&mut self, cells: &[Cell], colour: u8) {
        self.grid = paint(&self.grid, cells, colour);
    }

    /// Two to seven joined cells within a 3x3 box.
    fn blob_shape(&mut self) -> Vec<Cell> {
        let cell_count = self.between(2..=7);
        let mut cells = vec![(1, 1)];
        while cells.len() < cell_count {
            let row = self.between(0..=2);
            let column = self.between(0..=2);
            let is_adjacent = |&(other_row, other_column): &Cell| {
                other_row.abs_diff(row) + other_column.abs_diff(column) == 1
            };
            if cells.iter().any(is_adjacent) && !cells.contains(&(row, column)) {
                cells.push((row, column));
            }
        }
        cells
    }

    /// The border of a rectangle, sometimes with one cell missing.
    fn frame_shape(&mut self) -> Vec<Cell> {
        let size = self.random_size(3..=5, 3..=5);
        let mut cells = rectangle(size);
        cells.retain(|&(row, column)| {
            row == 0 || row == size.height - 1 || column == 0 || column == size.width - 1
        });
        if self.rng.random_bool(0.3) {
            cells.remove(self.between(0..=cells.len() - 1));
        }
        cells
    }

    /// Draws a random number of shapes, each in the next colour, where they touch nothing else.
    fn scatter(&mut self, count: RangeInclusive<usize>, random_shape: fn(&mut Self) -> Vec<Cell>) {
        for _ in 0..self.between(count) {
            let shape = random_shape(self);
            self.colours.rotate_left(1);
            if let Some(cells) = self.find_free_position(&shape) {
                self.paint(&cells, self.colours[0]);
            }
        }
    }

    /// The shape's cells at a random position where they neither cover nor touch a coloured cell.
    fn find_free_position(&mut self, shape: &[Cell]) -> Option<Vec<Cell>> {
        let size = Size {
            height: shape.iter().map(|(row, _)| row + 1).max().unwrap_or(0),
            width: shape.iter().map(|(_, column)| column + 1).max().unwrap_or(0),
        };
        for _ in 0..PLACEMENT_TRIES {
            let cells = translated(shape, self.random_corner(size));
            let is_free = cells
                .iter()
                .flat_map(|&cell| neighbours(&self.grid, cell).chain([cell]))
                .all(|(row, column)| self.grid.at(row, column) == BLACK);
            if is_free {
                return Some(cells);
            }
        }
        None
    }
}

/// The cells of a rectangle at the origin, in reading order.
fn rectangle(Size { height, width }: Size) -> Vec<Cell> {
    (0..height * width).map(|index| (index / width, index % width)).collect()
}

fn translated(cells: &[Cell], (down, right): Cell) -> Vec<Cell> {
    cells.iter().map(|(row, column)| (row + down, column + right)).collect()
}
