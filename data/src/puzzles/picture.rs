//! Draws grids as a PNG, in the colours of ARC's own viewer.

use anyhow::Result;

use crate::puzzles::grid::Grid;

/// The red, green and blue values of each of the ten colours.
pub const PALETTE: [[u8; 3]; 10] = [
    [0x00, 0x00, 0x00],
    [0x00, 0x74, 0xd9],
    [0xff, 0x41, 0x36],
    [0x2e, 0xcc, 0x40],
    [0xff, 0xdc, 0x00],
    [0xaa, 0xaa, 0xaa],
    [0xf0, 0x12, 0xbe],
    [0xff, 0x85, 0x1b],
    [0x7f, 0xdb, 0xff],
    [0x87, 0x0c, 0x25],
];

/// The name of each colour of [`PALETTE`].
pub const COLOUR_NAMES: [&str; 10] =
    ["black", "blue", "red", "green", "yellow", "grey", "magenta", "orange", "azure", "maroon"];

/// The distance in pixels from one grid line to the next.
const CELL_PIXELS: usize = 16;

// The palette of a picture has two more entries after the ten colours.
const LINE_INDEX: u8 = 10;
const LINE_COLOUR: [u8; 3] = [0x55; 3];
const BACKGROUND_INDEX: u8 = 11;
const BACKGROUND_COLOUR: [u8; 3] = [0xff; 3];

/// Draws a table of grids as a PNG, with a margin of one cell around each grid. Every column is as
/// wide as the widest grid of the table, and each row is as tall as its own tallest grid.
pub fn picture(rows: &[Vec<&Grid>]) -> Result<Vec<u8>> {
    // All lengths from here on are in pixels. A column's width and a row's height include a margin.
    let widest_grid = rows.iter().flatten().map(|grid| grid.width()).max().unwrap_or(0);
    let column_width = CELL_PIXELS * (widest_grid + 1);
    let column_count = rows.iter().map(Vec::len).max().unwrap_or(0);
    let width = CELL_PIXELS + column_count * column_width;
    let height = CELL_PIXELS + rows.iter().map(|row| row_height(row)).sum::<usize>();

    let mut canvas = Canvas { pixels: vec![BACKGROUND_INDEX; width * height], width };
    let mut top = CELL_PIXELS;
    for row in rows {
        for (column, grid) in row.iter().enumerate() {
            let left = CELL_PIXELS + column * column_width;
            canvas.draw_grid(grid, top, left);
        }
        top += row_height(row);
    }

    let mut palette = PALETTE.to_vec();
    palette.extend([LINE_COLOUR, BACKGROUND_COLOUR]);
    indexed_png(&canvas.pixels, width, &palette)
}

/// The height in pixels of a row of grids, with the margin below the row.
fn row_height(row: &[&Grid]) -> usize {
    let tallest_grid = row.iter().map(|grid| grid.height()).max().unwrap_or(0);
    CELL_PIXELS * (tallest_grid + 1)
}

struct Canvas {
    /// Indices into the palette, row by row, of shape [height * width].
    pixels: Vec<u8>,
    width: usize,
}

impl Canvas {
    /// Draws a grid and its lines, with the grid's top left corner at the given pixel.
    fn draw_grid(&mut self, grid: &Grid, top: usize, left: usize) {
        for y in 0..=CELL_PIXELS * grid.height() {
            for x in 0..=CELL_PIXELS * grid.width() {
                let is_line = y % CELL_PIXELS == 0 || x % CELL_PIXELS == 0;
                let colour =
                    if is_line { LINE_INDEX } else { grid.at(y / CELL_PIXELS, x / CELL_PIXELS) };
                self.pixels[(top + y) * self.width + left + x] = colour;
            }
        }
    }
}

/// Encodes an image as a PNG. `pixels` holds indices into `palette`, row by row.
pub fn indexed_png(pixels: &[u8], width: usize, palette: &[[u8; 3]]) -> Result<Vec<u8>> {
    let height = pixels.len() / width;
    let mut bytes = Vec::new();

    let mut encoder = png::Encoder::new(&mut bytes, width.try_into()?, height.try_into()?);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette.concat());

    let mut writer = encoder.write_header()?;
    writer.write_image_data(pixels)?;
    writer.finish()?;
    Ok(bytes)
}
