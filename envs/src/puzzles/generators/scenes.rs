//! Generates SFT samples in which a model describes a grid of simple objects. The grid is drawn
//! from the same objects that the description lists, so the description is always true. The samples
//! teach a model to read from text what it would see at a glance in a picture.

use arc_data::files::Fingerprint;
use arc_data::puzzles::{COLOUR_NAMES, Grid};
use arc_data::traces::{Conversation, Message, Turn};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::puzzles::GridFormat;

const REQUEST: &str = include_str!("../../../prompts/describe.md");
const REASONING: &str =
    "I take the commonest colour as the background, and the objects by their top rows.";
pub const MIN_SCENE_SIDE: usize = 6;
const MAX_OBJECT_SIDE: usize = 10;
/// How many random objects are tried for one scene.
const PLACEMENT_TRIES: usize = 60;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Solid,
    Frame,
    Plus,
    /// An L along two sides of its bounding box. The fields say where the two sides meet.
    Corner {
        at_bottom: bool,
        at_right: bool,
    },
    /// A falling diagonal runs from the top left to the bottom right.
    Diagonal {
        is_falling: bool,
    },
}

#[derive(Clone, Copy)]
struct Rectangle {
    top: usize,
    left: usize,
    height: usize,
    width: usize,
}

struct Object {
    shape: Shape,
    colour: u8,
    bounds: Rectangle,
}

struct Scene {
    grid: Grid,
    background: u8,
    objects: Vec<Object>,
}

/// Generates the sample with this seed and number: a request to describe a grid, and the answer.
/// The grid's sides range from [`MIN_SCENE_SIDE`] to `max_side`.
pub fn describe(seed: u64, number: usize, max_side: usize, format: GridFormat) -> Conversation {
    let id = format!("scene-{seed}-{number}");
    let mut rng = ChaCha8Rng::seed_from_u64(Fingerprint::default().add(&id).number());
    let scene = Scene::random(max_side, &mut rng);

    let request = REQUEST.replace("{grid}", format.spell("grid", &scene.grid).trim_end());
    let answer =
        Turn { reasoning: REASONING.to_owned(), content: scene.description(), calls: Vec::new() };
    let messages = vec![Message::User(request.trim_end().to_owned()), Message::Assistant(answer)];
    let metadata = [("id".to_owned(), id.into()), ("teacher".to_owned(), "scene".into())];
    Conversation { messages, tools: Vec::new(), metadata: metadata.into_iter().collect() }
}

impl Scene {
    /// Draws scenes until the background covers more than half of the grid.
    fn random(max_side: usize, rng: &mut ChaCha8Rng) -> Self {
        let height = rng.random_range(MIN_SCENE_SIDE..=max_side);
        let width = rng.random_range(MIN_SCENE_SIDE..=max_side);
        loop {
            let background = if rng.random_bool(0.7) { 0 } else { rng.random_range(1..10) };
            let objects =
                random_objects(Rectangle { top: 0, left: 0, height, width }, background, rng);
            let grid = Grid::from_fn(height, width, |row, column| {
                let object = objects.iter().find(|object| object.covers(row, column));
                object.map_or(background, |object| object.colour)
            });

            let background_cells = grid.cells().iter().filter(|&&cell| cell == background).count();
            if 2 * background_cells > height * width {
                return Self { grid, background, objects };
            }
        }
    }

    fn description(&self) -> String {
        let count = match self.objects.len() {
            1 => "1 object".to_owned(),
            count => format!("{count} objects"),
        };
        let background = colour_name(self.background);
        let mut lines = vec![format!("The background is {background}. On it: {count}.")];

        for (index, object) in self.objects.iter().enumerate() {
            let inside = match self.innermost_frame_around(object) {
                Some(frame_index) => format!(", inside object {}", frame_index + 1),
                None => String::new(),
            };
            lines.push(format!("{}. {}{inside}.", index + 1, object.description()));
        }
        lines.join("\n")
    }

    /// The index of the smallest frame that encloses the object.
    fn innermost_frame_around(&self, object: &Object) -> Option<usize> {
        let frames = self.objects.iter().enumerate().filter(|(_, frame)| frame.encloses(object));
        frames.min_by_key(|(_, frame)| frame.bounds.height).map(|(index, _)| index)
    }
}

/// Up to seven objects that do not touch, not even at a corner, in reading order.
fn random_objects(whole_grid: Rectangle, background: u8, rng: &mut ChaCha8Rng) -> Vec<Object> {
    let wanted_count = rng.random_range(2..=7);
    let mut objects: Vec<Object> = Vec::new();
    for _ in 0..PLACEMENT_TRIES {
        // Hardly any object would land inside a frame by chance, so half of the tries aim for a
        // frame.
        let interiors: Vec<Rectangle> = objects.iter().filter_map(Object::interior).collect();
        let area = match interiors.choose(rng) {
            Some(&interior) if rng.random_bool(0.5) => interior,
            _ => whole_grid,
        };
        let colour = (background + rng.random_range(1..10)) % 10;
        let new = Object::random(area, colour, rng);
        if objects.len() < wanted_count && objects.iter().all(|old| old.is_clear_of(&new)) {
            objects.push(new);
        }
    }
    objects.sort_by_key(|object| (object.bounds.top, object.bounds.left));
    objects
}

fn colour_name(colour: u8) -> String {
    format!("{} ({colour})", COLOUR_NAMES[usize::from(colour)])
}

impl Rectangle {
    fn contains(self, other: Self) -> bool {
        self.top <= other.top
            && self.left <= other.left
            && other.top + other.height <= self.top + self.height
            && other.left + other.width <= self.left + self.width
    }

    /// Whether this rectangle lies above `other` or to its left, with a gap of at least one cell.
    fn ends_before(self, other: Self) -> bool {
        self.top + self.height < other.top || self.left + self.width < other.left
    }
}

impl Object {
    /// A random object that lies within `area`.
    fn random(area: Rectangle, colour: u8, rng: &mut ChaCha8Rng) -> Self {
        let max_height = rng.random_range(1..=area.height.min(MAX_OBJECT_SIDE));
        let max_width = rng.random_range(1..=area.width.min(MAX_OBJECT_SIDE));
        let side = max_height.min(max_width);
        let shape = match rng.random_range(0..6) {
            0 | 1 if side >= 3 => Shape::Frame,
            2 if side >= 3 => Shape::Plus,
            3 if side >= 2 => Shape::Corner { at_bottom: rng.random(), at_right: rng.random() },
            4 if side >= 2 => Shape::Diagonal { is_falling: rng.random() },
            _ => Shape::Solid,
        };

        let (height, width) = match shape {
            Shape::Plus => {
                let odd_side = if side % 2 == 1 { side } else { side - 1 };
                (odd_side, odd_side)
            }
            Shape::Diagonal { .. } => (side, side),
            Shape::Solid => (max_height.div_ceil(2), max_width.div_ceil(2)),
            Shape::Frame | Shape::Corner { .. } => (max_height, max_width),
        };
        let top = area.top + rng.random_range(0..=area.height - height);
        let left = area.left + rng.random_range(0..=area.width - width);
        Self { shape, colour, bounds: Rectangle { top, left, height, width } }
    }

    fn covers(&self, grid_row: usize, grid_column: usize) -> bool {
        if !self.bounds.contains(Rectangle {
            top: grid_row,
            left: grid_column,
            height: 1,
            width: 1,
        }) {
            return false;
        }
        let row = grid_row - self.bounds.top;
        let column = grid_column - self.bounds.left;
        let last_row = self.bounds.height - 1;
        let last_column = self.bounds.width - 1;
        match self.shape {
            Shape::Solid => true,
            Shape::Frame => row == 0 || row == last_row || column == 0 || column == last_column,
            Shape::Plus => 2 * row == last_row || 2 * column == last_column,
            Shape::Corner { at_bottom, at_right } => {
                let corner_row = if at_bottom { last_row } else { 0 };
                let corner_column = if at_right { last_column } else { 0 };
                row == corner_row || column == corner_column
            }
            Shape::Diagonal { is_falling } => {
                column == if is_falling { row } else { last_row - row }
            }
        }
    }

    /// The area inside a frame in which another object does not touch the frame. `None` for other
    /// shapes, and for a frame that is too small to have such an area.
    fn interior(&self) -> Option<Rectangle> {
        let Rectangle { top, left, height, width } = self.bounds;
        if self.shape != Shape::Frame || height.min(width) < 5 {
            return None;
        }
        Some(Rectangle { top: top + 2, left: left + 2, height: height - 4, width: width - 4 })
    }

    fn encloses(&self, other: &Self) -> bool {
        self.interior().is_some_and(|interior| interior.contains(other.bounds))
    }

    /// Whether there is background between the two objects.
    fn is_clear_of(&self, other: &Self) -> bool {
        self.bounds.ends_before(other.bounds)
            || other.bounds.ends_before(self.bounds)
            || self.encloses(other)
            || other.encloses(self)
    }

    fn description(&self) -> String {
        let span = |unit: &str, first: usize, count: usize| match count {
            1 => format!("{unit} {first}"),
            _ => format!("{unit}s {first} to {}", first + count - 1),
        };
        let rows = span("row", self.bounds.top, self.bounds.height);
        let columns = span("column", self.bounds.left, self.bounds.width);
        format!("{} {}, in {rows} and {columns}", colour_name(self.colour), self.shape_name())
    }

    fn shape_name(&self) -> String {
        let Rectangle { height, width, .. } = self.bounds;
        let outline = if height == width { "square" } else { "rectangle" };
        match self.shape {
            Shape::Solid if height == 1 && width == 1 => "single cell".to_owned(),
            Shape::Solid if height == 1 => "horizontal line".to_owned(),
            Shape::Solid if width == 1 => "vertical line".to_owned(),
            Shape::Solid => format!("solid {outline}"),
            Shape::Frame => format!("hollow {outline}"),
            Shape::Plus => "plus".to_owned(),
            Shape::Corner { at_bottom, at_right } => {
                let row = if at_bottom { "bottom" } else { "top" };
                let column = if at_right { "right" } else { "left" };
                format!("L with its corner at the {row} {column}")
            }
            Shape::Diagonal { is_falling } => {
                format!("{} diagonal", if is_falling { "falling" } else { "rising" })
            }
        }
    }
}
