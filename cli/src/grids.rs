//! Draws puzzle grids and game boards in a terminal.

use anstyle::{AnsiColor, RgbColor, Style};
use arc_data::puzzles::{Grid, PALETTE};
use arc_envs::games::{Frame, SIDE};

/// In characters.
const CELL_WIDTH: usize = 2;
/// The spaces between two grids.
const GAP_WIDTH: usize = 4;

pub(crate) struct NamedGrid<'a> {
    pub name: String,
    pub grid: &'a Grid,
}

/// Draws grids beside each other, each under its name and size. A cell shows its digit on its
/// colour, so the grids can also be read without colours.
pub(crate) fn side_by_side(grids: &[NamedGrid]) -> String {
    let height = grids.iter().map(|named| named.grid.height()).max().unwrap_or(0);
    let mut lines = vec![String::new(); 1 + height];

    for NamedGrid { name, grid } in grids {
        let title = format!("{name} {}x{}", grid.height(), grid.width());
        let grid_width = CELL_WIDTH * grid.width();
        let column_width = title.len().max(grid_width) + GAP_WIDTH;
        lines[0] += &format!("{title:column_width$}");

        let mut rows = grid.rows();
        for line in &mut lines[1..] {
            let mut padding = column_width;
            if let Some(row) = rows.next() {
                line.extend(row.iter().map(|&colour| cell(colour)));
                padding -= grid_width;
            }
            *line += &" ".repeat(padding);
        }
    }

    let mut text = String::new();
    for line in &lines {
        text += line.trim_end();
        text.push('\n');
    }
    text + "\n"
}

fn cell(colour: u8) -> String {
    let [red, green, blue] = PALETTE[usize::from(colour)];
    let is_light = green > 0x80;
    let digit_colour = if is_light { AnsiColor::Black } else { AnsiColor::BrightWhite };
    let style = digit_colour.on(RgbColor(red, green, blue));
    format!("{style}{colour:>CELL_WIDTH$}{style:#}")
}

/// Draws a game's board, which cannot be read without colours. Each character is a half block that
/// shows two pixels: the upper one as its foreground, and the lower one as its background.
pub(crate) fn board(frame: &Frame) -> String {
    let pixel = |x, y| {
        let [red, green, blue] = arc_envs::games::PALETTE[usize::from(frame.at(x, y))];
        RgbColor(red, green, blue)
    };

    let mut text = String::new();
    for y in (0..SIDE).step_by(2) {
        let styles: Vec<Style> = (0..SIDE).map(|x| pixel(x, y).on(pixel(x, y + 1))).collect();
        // Neighbours with the same colours share one escape sequence.
        for same_colours in styles.chunk_by(PartialEq::eq) {
            let style = same_colours[0];
            let blocks = "▀".repeat(same_colours.len());
            text += &format!("{style}{blocks}{style:#}");
        }
        text.push('\n');
    }
    text
}
