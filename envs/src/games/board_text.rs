//! A board, and what has changed on it, as a model reads them.

use std::fmt::Write;

use crate::games::frame::{Frame, PIXELS, SIDE};
use crate::games::objects::{Object, find_objects, landmarks, moves, regions};

/// One for each colour. A letter after a space is one token, and a digit is two.
pub const LETTERS: [char; 16] =
    ['W', 'L', 'G', 'D', 'C', 'K', 'M', 'P', 'R', 'B', 'S', 'Y', 'O', 'N', 'E', 'V'];
const MOST_LISTED: usize = 12;
/// Up to so many cells in a row have spaces between them.
const MOST_SPACED: usize = 16;

/// How `arcengine` enlarges a square board: by a whole factor, and centred in one colour.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Layout {
    cells: usize,
    size: usize,
    margin: usize,
}

impl Layout {
    /// The coarsest that loses nothing of the frame.
    pub(crate) fn of(frame: &Frame) -> Self {
        let with = |cells| Self { cells, size: SIDE / cells, margin: SIDE % cells / 2 };
        (3..=SIDE / 2).map(with).find(|layout| layout.fits(frame)).unwrap_or(with(SIDE))
    }

    fn fits(self, frame: &Frame) -> bool {
        let corner = |at: usize| {
            let cell = at.checked_sub(self.margin)? / self.size;
            (cell < self.cells).then_some(self.start(cell))
        };
        (0..PIXELS).all(|index| {
            let (x, y) = corner(index % SIDE).zip(corner(index / SIDE)).unwrap_or((63, 63));
            frame.pixels()[index] == frame.at(x, y)
        })
    }

    fn start(self, cell: usize) -> usize {
        self.margin + cell * self.size
    }

    pub(crate) fn heading(self) -> String {
        match self {
            Self { size: 1, .. } => "Rows by y, with a letter for each x:".to_owned(),
            Self { cells, size, margin } => {
                format!("{cells}x{cells} cells of {size} pixels, from {margin},{margin}:")
            }
        }
    }
}

/// Its rows, and the objects that stand out. At full size, equal rows in a run are written once.
pub(crate) fn board(frame: &Frame, layout: Layout) -> String {
    let row = |y: usize| {
        let letters = (0..layout.cells).map(|x| letter(frame.at(layout.start(x), layout.start(y))));
        Vec::from_iter(letters).join(if layout.cells <= MOST_SPACED { " " } else { "" })
    };
    let (rows, mut text, mut y) = (Vec::from_iter((0..layout.cells).map(row)), String::new(), 0);
    for run in rows.chunk_by(|a, b| layout.size == 1 && a == b) {
        let _ = match layout.size {
            1 => writeln!(text, "{} {}", span(y, run.len()), run[0]),
            _ => writeln!(text, "{}", run[0]),
        };
        y += run.len();
    }
    let objects = find_objects(frame, |_| false);
    let mut rare = Vec::from_iter(landmarks(&objects));
    rare.sort_by_key(|object| object.colour);
    if !rare.is_empty() {
        text += &format!("Objects: {}", list(rare.into_iter().map(named).collect()));
    }
    text.trim_end().to_owned()
}

/// The objects that have moved, and then every other patch that has changed its colour.
pub(crate) fn changes(before: &Frame, after: &Frame) -> String {
    let [old, new] = [before, after].map(|frame| find_objects(frame, |_| false));
    let (mut is_told, mut told) = ([false; PIXELS], Vec::new());
    for (from, to) in moves(&old, &new) {
        from.pixels.iter().chain(&to.pixels).for_each(|&index| is_told[index] = true);
        told.push(format!("{} to {}", named(from), place(to)));
    }
    let change = |index: usize| {
        let [old, new] = [before, after].map(|frame| frame.pixels()[index]);
        (old != new && !is_told[index]).then_some((old, new))
    };
    for ((old, new), pixels) in regions(change) {
        let Object { x, y, width, height, .. } = Object::new(new, pixels);
        let (old, new, x, y) = (letter(old), letter(new), span(x, width), span(y, height));
        told.push(format!("{old} became {new} at {x},{y}"));
    }
    if told.is_empty() { "Nothing changed.".to_owned() } else { format!("Changed: {}", list(told)) }
}

fn letter(colour: u8) -> String {
    LETTERS[usize::from(colour)].to_string()
}

fn named(object: &Object) -> String {
    format!("{} {}", letter(object.colour), place(object))
}

fn place(object: &Object) -> String {
    format!("{},{}", object.centre() % SIDE, object.centre() / SIDE)
}

fn span(first: usize, length: usize) -> String {
    if length == 1 { first.to_string() } else { format!("{first}-{}", first + length - 1) }
}

fn list(mut items: Vec<String>) -> String {
    if items.len() > MOST_LISTED {
        let rest = items.split_off(MOST_LISTED).len();
        items.push(format!("and {rest} more"));
    }
    items.join("; ")
}

#[cfg(test)]
mod tests {
    use super::{Layout, board, changes};
    use crate::games::frame::Frame;

    /// 5x5 cells of 12 pixels, in a black margin of 2, with blue at one cell and green at the last.
    fn small(blue: (usize, usize)) -> Frame {
        Frame::from_fn(|index| match [index % 64, index / 64].map(|at| (at + 10) / 12) {
            [0 | 6, _] | [_, 0 | 6] => 5,
            [x, y] if (x - 1, y - 1) == blue => 9,
            [5, 5] => 14,
            _ => 0,
        })
    }

    #[test]
    fn an_enlarged_board_is_written_by_cells_and_a_move_by_its_two_places() {
        let layout = Layout::of(&small((1, 0)));
        assert_eq!(layout.heading(), "5x5 cells of 12 pixels, from 2,2:");
        let rows = "W B W W W\nW W W W W\nW W W W W\nW W W W W\nW W W W E";
        assert_eq!(board(&small((1, 0)), layout), format!("{rows}\nObjects: B 20,8; E 56,56"));
        assert_eq!(changes(&small((1, 0)), &small((1, 1))), "Changed: B 20,8 to 20,20");
        assert_eq!(changes(&small((1, 0)), &small((1, 0))), "Nothing changed.");
    }

    #[test]
    fn one_odd_pixel_gives_the_full_size_with_equal_rows_once() {
        let plain = Frame::from_fn(|_| 0);
        let marked = Frame::from_fn(|index| if index == 64 * 10 + 63 { 8 } else { 0 });
        let (white, text) = ("W".repeat(63), board(&marked, Layout::of(&marked)));
        assert_eq!(text, format!("0-9 {white}W\n10 {white}R\n11-63 {white}W\nObjects: R 63,10"));
        assert_eq!(changes(&plain, &marked), "Changed: W became R at 63,10");
    }
}
