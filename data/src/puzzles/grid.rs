//! The grid of colours that ARC tasks are made of. In JSON, a grid is a list of rows.

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

/// The longest side of a grid in ARC-AGI. Generated puzzles stay within this size.
pub const MAX_SIDE: usize = 30;
/// The longest side of any [`Grid`]. Other datasets, such as 1D-ARC, exceed [`MAX_SIDE`].
const SIDE_LIMIT: usize = 100;

/// A rectangle of colours from 0 to 9, with sides from 1 to 100.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "Value")]
pub struct Grid {
    width: usize,
    /// The colours row by row, of shape [height * width].
    cells: Vec<u8>,
}

impl Grid {
    /// Builds a grid from the colour at each row and column.
    ///
    /// # Panics
    /// If a side or a colour is out of range. Data from outside goes through [`Grid::from_json`].
    pub fn from_fn(
        height: usize,
        width: usize,
        mut colour: impl FnMut(usize, usize) -> u8,
    ) -> Self {
        assert!((1..=SIDE_LIMIT).contains(&height) && (1..=SIDE_LIMIT).contains(&width));
        let cells: Vec<u8> =
            (0..height * width).map(|index| colour(index / width, index % width)).collect();
        assert!(cells.iter().all(|&cell| cell <= 9));
        Self { width, cells }
    }

    /// Parses a list of rows. The error says what is wrong with the grid. A float such as `3.0`
    /// counts as a whole number.
    pub fn from_json(value: &Value) -> Result<Self, String> {
        let rows = value.as_array().ok_or("the grid is not a list of rows")?;
        let height = rows.len();
        let width = rows.first().and_then(Value::as_array).map_or(0, Vec::len);

        let mut cells = Vec::new();
        for (row_index, row) in rows.iter().enumerate() {
            let row = row.as_array().ok_or_else(|| format!("row {row_index} is not a list"))?;
            if row.len() != width {
                let length = row.len();
                return Err(format!(
                    "ragged grid: row {row_index} has {length} cells, row 0 has {width}"
                ));
            }
            if height.max(width) > SIDE_LIMIT {
                return Err(format!(
                    "the grid is {height}x{width}; no side may exceed {SIDE_LIMIT}"
                ));
            }

            for (column, cell) in row.iter().enumerate() {
                cells.push(parse_colour(cell, row_index, column)?);
            }
        }

        if cells.is_empty() {
            return Err("the grid is empty".to_owned());
        }
        Ok(Self { width, cells })
    }

    pub fn height(&self) -> usize {
        self.cells.len() / self.width
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The colour at a row and column, both from 0.
    pub fn at(&self, row: usize, column: usize) -> u8 {
        self.cells[row * self.width..][..self.width][column]
    }

    pub fn rows(&self) -> impl Iterator<Item = &[u8]> {
        self.cells.chunks(self.width)
    }

    /// All colours, row by row.
    pub fn cells(&self) -> &[u8] {
        &self.cells
    }

    /// The grid mirrored from left to right.
    pub fn flip_lr(&self) -> Self {
        let last_column = self.width - 1;
        Self::from_fn(self.height(), self.width, |row, column| self.at(row, last_column - column))
    }

    /// The grid mirrored from top to bottom.
    pub fn flip_ud(&self) -> Self {
        let last_row = self.height() - 1;
        Self::from_fn(self.height(), self.width, |row, column| self.at(last_row - row, column))
    }

    pub fn transpose(&self) -> Self {
        Self::from_fn(self.width, self.height(), |row, column| self.at(column, row))
    }

    /// The grid rotated anticlockwise by `quarters` quarter turns.
    pub fn rotate(&self, quarters: usize) -> Self {
        let mut grid = self.clone();
        for _ in 0..quarters % 4 {
            grid = grid.transpose().flip_ud();
        }
        grid
    }
}

/// Parses one cell. `row` and `column` are used only in the error message.
fn parse_colour(cell: &Value, row: usize, column: usize) -> Result<u8, String> {
    match cell.as_f64() {
        Some(number) if number.fract() == 0.0 && (0.0..=9.0).contains(&number) => Ok(number as u8),
        _ => {
            let cell = cell.to_string();
            Err(format!(
                "row {row}, column {column} holds {cell:.20}, not a whole number from 0 to 9"
            ))
        }
    }
}

impl Serialize for Grid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows())
    }
}

impl TryFrom<Value> for Grid {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        Self::from_json(&value)
    }
}
