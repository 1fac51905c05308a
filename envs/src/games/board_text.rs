//! Writes a board, and the changes between two boards, as text for a model to read.

use std::fmt::Write;

use crate::games::frame::{Frame, PIXELS, SIDE};
use crate::games::objects::{Object, find_objects, landmarks, moves, regions};

/// The letter for each colour. A letter after a space is one token, whereas a digit is two.
pub const LETTERS: [char; 16] =
    ['W', 'L', 'G', 'D', 'C', 'K', 'M', 'P', 'R', 'B', 'S', 'Y', 'O', 'N', 'E', 'V'];
/// A longer list of objects or changes ends with "and N more".
const MAX_LISTED_ITEMS: usize = 12;
/// A row with more cells than this is written without spaces between its letters.
const MAX_SPACED_CELLS: usize = 16;

/// How `arcengine` enlarges a square board to a frame: it scales the board by a whole factor, and
/// centres it in a margin of one colour.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Layout {
    cells_per_side: usize,
    /// The side of a cell, in pixels.
    cell_size: usize,
    /// The pixels before the first cell.
    margin: usize,
}

impl Layout {
    /// Finds the coarsest layout that loses no detail of the frame.
    pub(crate) fn of(frame: &Frame) -> Self {
        let mut enlarged = (3..=SIDE / 2).map(Self::with_cells);
        enlarged.find(|layout| layout.fits(frame)).unwrap_or(Self::with_cells(SIDE))
    }

    fn with_cells(cells_per_side: usize) -> Self {
        Self { cells_per_side, cell_size: SIDE / cells_per_side, margin: SIDE % cells_per_side / 2 }
    }

    /// Whether every cell has a single colour, and so has the margin.
    fn fits(self, frame: &Frame) -> bool {
        (0..PIXELS).all(|index| {
            let left = self.start_of_cell_at(index % SIDE);
            let top = self.start_of_cell_at(index / SIDE);
            let expected = match (left, top) {
                (Some(x), Some(y)) => frame.at(x, y),
                // If there is a margin, the frame's last pixel lies in it.
                _ => frame.at(SIDE - 1, SIDE - 1),
            };
            frame.pixels()[index] == expected
        })
    }

    /// The x or y at which a pixel's cell begins, or `None` for a pixel in the margin.
    fn start_of_cell_at(self, coordinate: usize) -> Option<usize> {
        let cell = coordinate.checked_sub(self.margin)? / self.cell_size;
        (cell < self.cells_per_side).then_some(self.start_of_cell(cell))
    }

    fn start_of_cell(self, cell: usize) -> usize {
        self.margin + cell * self.cell_size
    }

    /// The line that tells the model how the letters of a board map to pixels.
    pub(crate) fn heading(self) -> String {
        let Self { cells_per_side: cells, cell_size, margin } = self;
        if cell_size == 1 {
            "Rows by y, with a letter for each x:".to_owned()
        } else {
            format!("{cells}x{cells} cells of {cell_size} pixels, from {margin},{margin}:")
        }
    }
}

/// Writes the board's rows, followed by its landmarks. When each cell is a single pixel, a run of
/// equal rows is written once, after its range of y.
pub(crate) fn board(frame: &Frame, layout: Layout) -> String {
    let rows: Vec<String> =
        (0..layout.cells_per_side).map(|row| row_text(frame, layout, row)).collect();

    let mut text = String::new();
    if layout.cell_size == 1 {
        let mut y = 0;
        for run in rows.chunk_by(|a, b| a == b) {
            let _ = writeln!(text, "{} {}", span(y, run.len()), run[0]);
            y += run.len();
        }
    } else {
        text = rows.join("\n") + "\n";
    }

    let objects = find_objects(frame, |_| false);
    let mut listed: Vec<&Object> = landmarks(&objects).collect();
    listed.sort_by_key(|object| object.colour);
    if !listed.is_empty() {
        let names = listed.into_iter().map(colour_and_position).collect();
        text += &format!("Objects: {}", short_list(names));
    }
    text.trim_end().to_owned()
}

fn row_text(frame: &Frame, layout: Layout, row: usize) -> String {
    let y = layout.start_of_cell(row);
    let letters: Vec<String> = (0..layout.cells_per_side)
        .map(|column| letter(frame.at(layout.start_of_cell(column), y)))
        .collect();
    letters.join(if layout.cells_per_side <= MAX_SPACED_CELLS { " " } else { "" })
}

/// Lists the objects that have moved, and then every other patch that has changed its colour.
pub(crate) fn changes(before: &Frame, after: &Frame) -> String {
    let old_objects = find_objects(before, |_| false);
    let new_objects = find_objects(after, |_| false);
    let mut items = Vec::new();

    let mut is_part_of_move = [false; PIXELS];
    for (from, to) in moves(&old_objects, &new_objects) {
        for &index in from.pixels.iter().chain(&to.pixels) {
            is_part_of_move[index] = true;
        }
        items.push(format!("{} to {}", colour_and_position(from), position(to)));
    }

    let colour_change = |index: usize| {
        let old = before.pixels()[index];
        let new = after.pixels()[index];
        (old != new && !is_part_of_move[index]).then_some((old, new))
    };
    for ((old, new), pixels) in regions(colour_change) {
        let patch = Object::new(new, pixels);
        let columns = span(patch.x, patch.width);
        let rows = span(patch.y, patch.height);
        items.push(format!("{} became {} at {columns},{rows}", letter(old), letter(new)));
    }

    if items.is_empty() {
        "Nothing changed.".to_owned()
    } else {
        format!("Changed: {}", short_list(items))
    }
}

fn letter(colour: u8) -> String {
    LETTERS[usize::from(colour)].to_string()
}

fn colour_and_position(object: &Object) -> String {
    format!("{} {}", letter(object.colour), position(object))
}

fn position(object: &Object) -> String {
    let centre = object.centre();
    format!("{},{}", centre % SIDE, centre / SIDE)
}

/// An inclusive range of coordinates, such as `3-5`, or a single coordinate.
fn span(first: usize, length: usize) -> String {
    if length == 1 { first.to_string() } else { format!("{first}-{}", first + length - 1) }
}

fn short_list(mut items: Vec<String>) -> String {
    if items.len() > MAX_LISTED_ITEMS {
        let omitted = items.len() - MAX_LISTED_ITEMS;
        items.truncate(MAX_LISTED_ITEMS);
        items.push(format!("and {omitted} more"));
    }
    items.join("; ")
}

#[cfg(test)]
mod tests {
    use super::{Layout, board, changes};
    use crate::games::frame::Frame;

    /// 5x5 cells of 12 pixels, in a black margin of 2. The cell at `blue_x` and `blue_y` is blue,
    /// and the last cell is green.
    fn enlarged_board(blue_x: usize, blue_y: usize) -> Frame {
        // Counts the cells from 1, so that 0 and 6 are the margin.
        let cell = |coordinate: usize| (coordinate + 10) / 12;
        Frame::from_fn(|index| match (cell(index % 64), cell(index / 64)) {
            (0 | 6, _) | (_, 0 | 6) => 5,
            (x, y) if x - 1 == blue_x && y - 1 == blue_y => 9,
            (5, 5) => 14,
            _ => 0,
        })
    }

    #[test]
    fn an_enlarged_board_is_written_by_cells_and_a_move_by_its_two_positions() {
        let frame = enlarged_board(1, 0);
        let layout = Layout::of(&frame);
        assert_eq!(layout.heading(), "5x5 cells of 12 pixels, from 2,2:");

        let rows = "W B W W W\nW W W W W\nW W W W W\nW W W W W\nW W W W E";
        assert_eq!(board(&frame, layout), format!("{rows}\nObjects: B 20,8; E 56,56"));
        assert_eq!(changes(&frame, &enlarged_board(1, 1)), "Changed: B 20,8 to 20,20");
        assert_eq!(changes(&frame, &frame), "Nothing changed.");
    }

    #[test]
    fn a_board_with_a_lone_pixel_is_written_at_full_size_with_equal_rows_merged() {
        let plain = Frame::from_fn(|_| 0);
        let marked = Frame::from_fn(|index| if index == 64 * 10 + 63 { 8 } else { 0 });

        let text = board(&marked, Layout::of(&marked));
        let white = "W".repeat(63);
        assert_eq!(text, format!("0-9 {white}W\n10 {white}R\n11-63 {white}W\nObjects: R 63,10"));
        assert_eq!(changes(&plain, &marked), "Changed: W became R at 63,10");
    }
}
