//! Grids as a PNG, in the colours of ARC's own viewer.

use anyhow::Result;

use crate::puzzles::grid::Grid;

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

pub const COLOUR_NAMES: [&str; 10] =
    ["black", "blue", "red", "green", "yellow", "grey", "magenta", "orange", "azure", "maroon"];

/// Pixels from one line between cells to the next.
const CELL: usize = 16;
const LINE: u8 = 10;
const PAPER: u8 = 11;

/// Draws rows of grids, with a margin of one cell around each.
pub fn picture(rows: &[Vec<&Grid>]) -> Result<Vec<u8>> {
    let widest = rows.iter().flatten().map(|grid| grid.width()).max().unwrap_or(0);
    let tallest = |row: &Vec<&Grid>| row.iter().map(|grid| grid.height()).max().unwrap_or(0);
    let width = CELL * (rows.iter().map(Vec::len).max().unwrap_or(0) * (widest + 1) + 1);
    let height = CELL * (rows.iter().map(|row| tallest(row) + 1).sum::<usize>() + 1);
    let mut pixels = vec![PAPER; width * height];
    let mut top = CELL;
    for row in rows {
        for (place, grid) in row.iter().enumerate() {
            let left = CELL * (place * (widest + 1) + 1);
            for y in 0..=CELL * grid.height() {
                for x in 0..=CELL * grid.width() {
                    let is_line = y % CELL == 0 || x % CELL == 0;
                    let colour = if is_line { LINE } else { grid.at(y / CELL, x / CELL) };
                    pixels[(top + y) * width + left + x] = colour;
                }
            }
        }
        top += CELL * (tallest(row) + 1);
    }
    indexed_png(&pixels, width, &[&PALETTE[..], &[[0x55; 3], [0xff; 3]]].concat())
}

/// `pixels` are places in the palette, row by row.
pub fn indexed_png(pixels: &[u8], width: usize, palette: &[[u8; 3]]) -> Result<Vec<u8>> {
    let (mut bytes, height) = (Vec::new(), pixels.len() / width);
    let mut encoder = png::Encoder::new(&mut bytes, width.try_into()?, height.try_into()?);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette.concat());
    let mut writer = encoder.write_header()?;
    writer.write_image_data(pixels)?;
    writer.finish()?;
    Ok(bytes)
}
