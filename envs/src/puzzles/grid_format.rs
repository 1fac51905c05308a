//! The ways in which a prompt can write a grid as text.

use std::cmp::Reverse;

use arc_data::puzzles::Grid;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a prompt writes a grid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GridFormat {
    /// One line of digits for each row. This takes a third as many tokens as JSON.
    #[default]
    Digits,
    /// Digits separated by spaces, which keep a tokenizer from merging them.
    Spaced,
    /// Digits separated by spaces, with the numbers of the rows and columns.
    Indexed,
    /// The commonest colour as the background, and the coordinates of every other colour's cells.
    Coordinates,
}

impl GridFormat {
    /// Writes the grid below a heading with its name and size. Every line ends in a newline.
    pub fn spell(self, name: &str, grid: &Grid) -> String {
        let lines = match self {
            Self::Digits => digit_lines(grid, ""),
            Self::Spaced => digit_lines(grid, " "),
            Self::Indexed => indexed_lines(grid),
            Self::Coordinates => coordinate_lines(grid),
        };
        format!("{name} {}x{}\n{}\n", grid.height(), grid.width(), lines.join("\n"))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Digits => "digits",
            Self::Spaced => "spaced",
            Self::Indexed => "indexed",
            Self::Coordinates => "coordinates",
        }
    }
}

fn digit_lines(grid: &Grid, separator: &str) -> Vec<String> {
    let line = |row: &[u8]| row.iter().map(u8::to_string).collect::<Vec<_>>().join(separator);
    grid.rows().map(line).collect()
}

fn indexed_lines(grid: &Grid) -> Vec<String> {
    let column_numbers: String = (0..grid.width()).map(|column| format!("{column:>3}")).collect();
    let mut lines = vec![format!("   {column_numbers}")];
    for (row_number, row) in grid.rows().enumerate() {
        let cells: String = row.iter().map(|colour| format!("{colour:>3}")).collect();
        lines.push(format!("{row_number:>2}:{cells}"));
    }
    lines
}

fn coordinate_lines(grid: &Grid) -> Vec<String> {
    let mut cells_by_colour: [Vec<String>; 10] = Default::default();
    for (row, colours) in grid.rows().enumerate() {
        for (column, &colour) in colours.iter().enumerate() {
            cells_by_colour[usize::from(colour)].push(format!("({row},{column})"));
        }
    }

    // In a tie, the lowest colour is the background.
    let background =
        (0..10).min_by_key(|&colour| Reverse(cells_by_colour[colour].len())).unwrap_or(0);
    let mut lines = vec![format!("background {background}")];
    for (colour, cells) in cells_by_colour.iter().enumerate() {
        if colour != background && !cells.is_empty() {
            lines.push(format!("{colour}: {}", cells.join(" ")));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::{Grid, GridFormat};

    #[test]
    fn each_format_spells_rows_before_columns() {
        let grid = Grid::from_fn(2, 3, |row, column| [[7, 7, 1], [0, 7, 1]][row][column]);
        for (format, expected) in [
            (GridFormat::Digits, "771\n071\n"),
            (GridFormat::Spaced, "7 7 1\n0 7 1\n"),
            (GridFormat::Indexed, "     0  1  2\n 0:  7  7  1\n 1:  0  7  1\n"),
            (GridFormat::Coordinates, "background 7\n0: (1,0)\n1: (0,2) (1,2)\n"),
        ] {
            assert_eq!(format.spell("g", &grid), format!("g 2x3\n{expected}"));
        }
    }
}
