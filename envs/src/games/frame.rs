//! A frame: one picture of a game's board, with its JSON and PNG forms.

use std::sync::Arc;

use anyhow::Result;
use arc_data::puzzles::indexed_png;
use serde::{Deserialize, Serialize};

/// A frame's width and height, in pixels.
pub const SIDE: usize = 64;
pub const PIXELS: usize = SIDE * SIDE;
/// A PNG shows each of a frame's pixels as a square with this side.
const PNG_SCALE: usize = 8;

/// The colours of ARC Prize's own viewer.
pub const PALETTE: [[u8; 3]; 16] = [
    [0xff, 0xff, 0xff],
    [0xcc, 0xcc, 0xcc],
    [0x99, 0x99, 0x99],
    [0x66, 0x66, 0x66],
    [0x33, 0x33, 0x33],
    [0x00, 0x00, 0x00],
    [0xe5, 0x3a, 0xa3],
    [0xff, 0x7b, 0xcc],
    [0xf9, 0x3c, 0x31],
    [0x1e, 0x93, 0xff],
    [0x88, 0xd8, 0xf1],
    [0xff, 0xdc, 0x00],
    [0xff, 0x85, 0x1b],
    [0x92, 0x12, 0x31],
    [0x4f, 0xcc, 0x30],
    [0xa3, 0x56, 0xd6],
];

/// A board in 16 colours. A pixel's index is `64 * y + x`. In JSON a frame is a string with one
/// hexadecimal digit for each pixel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Frame(Arc<[u8; PIXELS]>);

impl Frame {
    /// Builds a frame from the colour at each index. Only a colour's low four bits are used.
    pub fn from_fn(mut colour: impl FnMut(usize) -> u8) -> Self {
        Self(Arc::new(std::array::from_fn(|index| colour(index) & 15)))
    }

    pub fn pixels(&self) -> &[u8; PIXELS] {
        &self.0
    }

    pub fn at(&self, x: usize, y: usize) -> u8 {
        self.0[SIDE * y + x]
    }

    /// Encodes the frame as an enlarged PNG image.
    pub fn png(&self) -> Result<Vec<u8>> {
        let side = PNG_SCALE * SIDE;
        let pixels: Vec<u8> = (0..side * side)
            .map(|index| self.at(index % side / PNG_SCALE, index / side / PNG_SCALE))
            .collect();
        indexed_png(&pixels, side, &PALETTE)
    }
}

/// Writes each colour as one hexadecimal digit.
pub(crate) fn hex(colours: &[u8]) -> String {
    colours.iter().filter_map(|&colour| char::from_digit(colour.into(), 16)).collect()
}

impl From<Frame> for String {
    fn from(frame: Frame) -> Self {
        hex(frame.pixels())
    }
}

impl TryFrom<String> for Frame {
    type Error = &'static str;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        let colours: Option<Vec<u8>> =
            digits.chars().map(|digit| Some(digit.to_digit(16)? as u8)).collect();
        let pixels = colours.and_then(|colours| colours.try_into().ok());
        let pixels = pixels.ok_or("a frame is not 64x64 in 16 colours")?;
        Ok(Self(Arc::new(pixels)))
    }
}
