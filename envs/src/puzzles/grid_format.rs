use std::cmp::Reverse;

use arc_data::puzzles::Grid;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a prompt spells a grid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GridFormat {
    /// A row a line. Bare digits cost a third of the tokens that JSON does.
    #[default]
    Digits,
    /// With spaces, which keep a tokenizer from joining digits.
    Spaced,
    /// With the numbers of the rows and columns too.
    Indexed,
    /// The commonest colour, and the places of each other one.
    Coordinates,
}

impl GridFormat {
    /// The grid under a line with its name and size. Every line ends in a newline.
    pub fn spell(self, name: &str, grid: &Grid) -> String {
        let joined =
            |row: &[u8], between| row.iter().map(u8::to_string).collect::<Vec<_>>().join(between);
        let padded = |cells: &mut dyn Iterator<Item = usize>| {
            cells.map(|n| format!("{n:>3}")).collect::<String>()
        };
        let mut lines = vec![format!("{name} {}x{}", grid.height(), grid.width())];
        match self {
            Self::Digits => lines.extend(grid.rows().map(|row| joined(row, ""))),
            Self::Spaced => lines.extend(grid.rows().map(|row| joined(row, " "))),
            Self::Indexed => {
                lines.push(format!("   {}", padded(&mut (0..grid.width()))));
                let cells = |row: &[u8]| padded(&mut row.iter().map(|&colour| colour.into()));
                lines.extend(
                    grid.rows().enumerate().map(|(r, row)| format!("{r:>2}:{}", cells(row))),
                );
            }
            Self::Coordinates => {
                let mut places: [Vec<String>; 10] = Default::default();
                for (at, &colour) in grid.cells().iter().enumerate() {
                    let (row, column) = (at / grid.width(), at % grid.width());
                    places[usize::from(colour)].push(format!("({row},{column})"));
                }
                let commonest =
                    (0..10).min_by_key(|&colour| Reverse(places[colour].len())).unwrap_or(0);
                lines.push(format!("background {commonest}"));
                let others =
                    (0..10).filter(|&colour| colour != commonest && !places[colour].is_empty());
                lines
                    .extend(others.map(|colour| format!("{colour}: {}", places[colour].join(" "))));
            }
        }
        lines.join("\n") + "\n"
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

#[cfg(test)]
mod tests {
    use super::{Grid, GridFormat};

    #[test]
    fn each_format_spells_rows_before_columns() {
        let grid = Grid::from_fn(2, 3, |r, c| [[7, 7, 1], [0, 7, 1]][r][c]);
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
