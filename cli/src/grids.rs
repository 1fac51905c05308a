//! Grids in a terminal. A cell shows its digit on its colour, so nothing is lost without colours.

use anstyle::{AnsiColor, RgbColor, Style};
use arc_data::puzzles::{Grid, PALETTE};
use arc_envs::games::{Frame, SIDE};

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

/// A game's board, with two rows of pixels in a line. It does need colours.
pub(crate) fn board(frame: &Frame) -> String {
    let colour = |x, y| {
        let [red, green, blue] = arc_envs::games::PALETTE[usize::from(frame.at(x, y))];
        RgbColor(red, green, blue)
    };
    let line = |y: usize| {
        let styles = Vec::from_iter((0..SIDE).map(|x| colour(x, y).on(colour(x, y + 1))));
        let run = |run: &[Style]| format!("{0}{1}{0:#}", run[0], "▀".repeat(run.len()));
        styles.chunk_by(PartialEq::eq).map(run).collect::<String>() + "\n"
    };
    (0..SIDE).step_by(2).map(line).collect()
}

fn cell(colour: u8) -> String {
    let [red, green, blue] = PALETTE[usize::from(colour)];
    let ink = if green > 0x80 { AnsiColor::Black } else { AnsiColor::BrightWhite };
    let style = ink.on(RgbColor(red, green, blue));
    format!("{style}{colour:>CELL$}{style:#}")
}
