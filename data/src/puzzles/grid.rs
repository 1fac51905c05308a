use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

/// The longest side in ARC-AGI, which generated puzzles keep to.
pub const MAX_SIDE: usize = 30;
/// The longest side of any grid. Other datasets, such as 1D-ARC, go past ARC-AGI's.
const SIDE_LIMIT: usize = 100;

/// A rectangle of colours from 0 to 9, with sides from 1 to 100.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "Value")]
pub struct Grid {
    width: usize,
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
        let cells: Vec<u8> = (0..height * width).map(|i| colour(i / width, i % width)).collect();
        assert!(cells.iter().all(|&cell| cell <= 9));
        Self { width, cells }
    }

    /// Reads a list of rows, or says what is wrong with it. `3.0` counts as a whole number.
    pub fn from_json(value: &Value) -> Result<Self, String> {
        let rows = value.as_array().ok_or("the grid is not a list of rows")?;
        let mut width = 0;
        let mut cells = Vec::new();
        for (r, row) in rows.iter().enumerate() {
            let row = row.as_array().ok_or_else(|| format!("row {r} is not a list"))?;
            if r == 0 {
                width = row.len();
            }
            if row.len() != width {
                let found = row.len();
                return Err(format!("ragged grid: row {r} has {found} cells, row 0 has {width}"));
            }
            if rows.len().max(width) > SIDE_LIMIT {
                let height = rows.len();
                return Err(format!("the grid is {height}x{width}; no side may pass {SIDE_LIMIT}"));
            }
            for (c, cell) in row.iter().enumerate() {
                let colour = cell.as_f64().filter(|n| n.fract() == 0.0 && (0.0..=9.0).contains(n));
                cells.push(colour.ok_or_else(|| {
                    let cell = cell.to_string();
                    format!("row {r}, column {c} holds {cell:.20}, not a whole number from 0 to 9")
                })? as u8);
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

    pub fn flip_lr(&self) -> Self {
        Self::from_fn(self.height(), self.width, |r, c| self.at(r, self.width - 1 - c))
    }

    pub fn flip_ud(&self) -> Self {
        Self::from_fn(self.height(), self.width, |r, c| self.at(self.height() - 1 - r, c))
    }

    pub fn transpose(&self) -> Self {
        Self::from_fn(self.width, self.height(), |r, c| self.at(c, r))
    }

    /// Turned anticlockwise by `quarters` right angles.
    pub fn rotate(&self, quarters: usize) -> Self {
        (0..quarters % 4).fold(self.clone(), |grid, _| grid.transpose().flip_ud())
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
