//! Grids in a terminal. A cell shows its digit on its colour, so nothing is lost without colours.

use anstyle::{AnsiColor, RgbColor};
use arc_puzzles::{Grid, PALETTE};

const CELL: usize = 2;
const GAP: usize = 4;

/// Grids beside each other, each under its title and size.
pub(crate) fn side_by_side(grids: &[(String, &Grid)]) -> String {
    let height = grids.iter().map(|(_, grid)| grid.height()).max().unwrap_or(0);
    let mut lines = vec![String::new(); 1 + height];
    for (name, grid) in grids {
        let title = format!("{name} {}x{}", grid.height(), grid.width());
        let (drawn, width) = (CELL * grid.width(), title.len().max(CELL * grid.width()) + GAP);
        lines[0] += &format!("{title:width$}");
        let mut rows = grid.rows();
        for line in &mut lines[1..] {
            let row = rows.next();
            line.extend(row.into_iter().flatten().map(|&colour| cell(colour)));
            *line += &" ".repeat(width - row.map_or(0, |_| drawn));
        }
    }
    lines.iter().flat_map(|line| [line.trim_end(), "\n"]).chain(["\n"]).collect()
}

fn cell(colour: u8) -> String {
    let [red, green, blue] = PALETTE[usize::from(colour)];
    let ink = if green > 0x80 { AnsiColor::Black } else { AnsiColor::BrightWhite };
    let style = ink.on(RgbColor(red, green, blue));
    format!("{style}{colour:>CELL$}{style:#}")
}
