//! Scenes of simple objects, each with a description that is true because the scene is drawn
//! from it. They teach a model in text what it would see at a glance in a picture.

use arc_data::files::Fingerprint;
use arc_data::puzzles::{COLOUR_NAMES, Grid};
use arc_data::traces::{Conversation, Message, Turn};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::puzzles::GridFormat;

const REQUEST: &str = include_str!("../../../prompts/describe.md");
pub const MIN_SCENE_SIDE: usize = 6;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Solid,
    Frame,
    Plus,
    /// Two sides of its box: the bottom or else the top, and the right or else the left.
    Corner(bool, bool),
    Diagonal(bool),
}

struct Object {
    shape: Shape,
    colour: u8,
    top: usize,
    left: usize,
    height: usize,
    width: usize,
}

/// The sample of that number. Its grid has sides from [`MIN_SCENE_SIDE`] to `max_side`.
pub fn describe(seed: u64, number: usize, max_side: usize, format: GridFormat) -> Conversation {
    let id = format!("scene-{seed}-{number}");
    let mut random = ChaCha8Rng::seed_from_u64(Fingerprint::default().add(&id).number());
    let [height, width] = [(); 2].map(|()| random.random_range(MIN_SCENE_SIDE..=max_side));
    let (grid, background, objects) = loop {
        let background = if random.random_bool(0.7) { 0 } else { random.random_range(1..10) };
        let objects = place(height, width, background, &mut random);
        let colour = |r, c| {
            objects.iter().find(|object| object.covers(r, c)).map_or(background, |o| o.colour)
        };
        let grid = Grid::from_fn(height, width, colour);
        if 2 * grid.cells().iter().filter(|cell| **cell == background).count() > height * width {
            break (grid, background, objects);
        }
    };

    let count = if objects.len() == 1 {
        "1 object".to_owned()
    } else {
        format!("{} objects", objects.len())
    };
    let mut lines = vec![format!("The background is {}. On it: {count}.", colour_name(background))];
    for (index, object) in objects.iter().enumerate() {
        let around = objects.iter().enumerate().filter(|(_, frame)| frame.encloses(object));
        let nearest = around.min_by_key(|(_, frame)| frame.height);
        let inside =
            nearest.map_or(String::new(), |(frame, _)| format!(", inside object {}", frame + 1));
        lines.push(format!("{}. {}{inside}.", index + 1, object.account()));
    }
    let reasoning =
        "I take the commonest colour as the background, and the objects by their top rows.";
    let turn =
        Turn { reasoning: reasoning.to_owned(), content: lines.join("\n"), calls: Vec::new() };
    let request = REQUEST.replace("{grid}", format.spell("grid", &grid).trim_end());
    let messages = vec![Message::User(request.trim_end().to_owned()), Message::Assistant(turn)];
    let metadata = [("id".to_owned(), id.into()), ("teacher".to_owned(), "scene".into())];
    Conversation { messages, tools: Vec::new(), metadata: metadata.into_iter().collect() }
}

/// Objects that do not touch, not even at a corner, in reading order.
fn place(height: usize, width: usize, background: u8, random: &mut ChaCha8Rng) -> Vec<Object> {
    let (mut objects, wanted) = (Vec::<Object>::new(), random.random_range(2..=7));
    for _ in 0..60 {
        // Left to chance, nothing would land in a frame.
        let roomy =
            objects.iter().filter(|o| o.shape == Shape::Frame && o.height.min(o.width) >= 5);
        let room =
            match roomy.collect::<Vec<_>>().choose(random).filter(|_| random.random_bool(0.5)) {
                Some(frame) => [frame.top + 2, frame.left + 2, frame.height - 4, frame.width - 4],
                None => [0, 0, height, width],
            };
        let colour = (background + random.random_range(1..10)) % 10;
        let new = Object::random(room, colour, random);
        if objects.len() < wanted && objects.iter().all(|old| old.is_clear_of(&new)) {
            objects.push(new);
        }
    }
    objects.sort_by_key(|object| (object.top, object.left));
    objects
}

fn colour_name(colour: u8) -> String {
    format!("{} ({colour})", COLOUR_NAMES[usize::from(colour)])
}

impl Object {
    fn random([top, left, rows, columns]: [usize; 4], colour: u8, random: &mut ChaCha8Rng) -> Self {
        let (mut height, mut width) =
            (random.random_range(1..=rows.min(10)), random.random_range(1..=columns.min(10)));
        let side = height.min(width);
        let shape = match random.random_range(0..6) {
            0 | 1 if side >= 3 => Shape::Frame,
            2 if side >= 3 => Shape::Plus,
            3 if side >= 2 => Shape::Corner(random.random(), random.random()),
            4 if side >= 2 => Shape::Diagonal(random.random()),
            _ => Shape::Solid,
        };
        (height, width) = match shape {
            Shape::Plus => ((side - 1) | 1, (side - 1) | 1),
            Shape::Diagonal(_) => (side, side),
            Shape::Solid => (height.div_ceil(2), width.div_ceil(2)),
            _ => (height, width),
        };
        let top = top + random.random_range(0..=rows - height);
        let left = left + random.random_range(0..=columns - width);
        Self { shape, colour, top, left, height, width }
    }

    fn covers(&self, row: usize, column: usize) -> bool {
        let (r, c) = (row.wrapping_sub(self.top), column.wrapping_sub(self.left));
        let (last_row, last_column) = (self.height - 1, self.width - 1);
        r <= last_row
            && c <= last_column
            && match self.shape {
                Shape::Solid => true,
                Shape::Frame => r % last_row == 0 || c % last_column == 0,
                Shape::Plus => 2 * r == last_row || 2 * c == last_column,
                Shape::Corner(bottom, right) => {
                    r == last_row * usize::from(bottom) || c == last_column * usize::from(right)
                }
                Shape::Diagonal(falling) => c == if falling { r } else { last_row - r },
            }
    }

    /// With a cell of background between them.
    fn encloses(&self, other: &Self) -> bool {
        self.shape == Shape::Frame
            && (self.top + 2 <= other.top && other.top + other.height + 2 <= self.top + self.height)
            && (self.left + 2 <= other.left
                && other.left + other.width + 2 <= self.left + self.width)
    }

    fn is_clear_of(&self, other: &Self) -> bool {
        let is_before = |a: &Self, b: &Self| {
            a.top + a.height < b.top || a.left + a.width < b.left || a.encloses(b)
        };
        is_before(self, other) || is_before(other, self)
    }

    fn account(&self) -> String {
        let Self { top, left, height, width, .. } = *self;
        let form = if height == width { "square" } else { "rectangle" };
        let shape = match (self.shape, height, width) {
            (Shape::Solid, 1, 1) => "single cell".to_owned(),
            (Shape::Solid, 1, _) => "horizontal line".to_owned(),
            (Shape::Solid, _, 1) => "vertical line".to_owned(),
            (Shape::Solid, ..) => format!("solid {form}"),
            (Shape::Frame, ..) => format!("hollow {form}"),
            (Shape::Plus, ..) => "plus".to_owned(),
            (Shape::Corner(bottom, right), ..) => {
                let (row, column) =
                    (["top", "bottom"][usize::from(bottom)], ["left", "right"][usize::from(right)]);
                format!("L with its corner at the {row} {column}")
            }
            (Shape::Diagonal(falling), ..) => {
                format!("{} diagonal", if falling { "falling" } else { "rising" })
            }
        };
        let span = |what: &str, first: usize, count: usize| match count {
            1 => format!("{what} {first}"),
            _ => format!("{what}s {first} to {}", first + count - 1),
        };
        let (rows, columns) = (span("row", top, height), span("column", left, width));
        format!("{} {shape}, in {rows} and {columns}", colour_name(self.colour))
    }
}
