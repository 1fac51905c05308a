//! The built-in families of puzzles. Their rules are implemented in Rust, independently of the
//! search teacher's operations in Python, so each implementation checks the other.

mod objects;
mod rules;
mod sketch;

use anyhow::Result;
use arc_data::files::{bad_input, suggest};
use arc_data::puzzles::Grid;

use self::rules::{Side, above, beside, mirror_right, upscale};

pub(crate) use self::sketch::{Size, Sketch};

/// Puzzles that share a rule, and differ in their random inputs.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub name: &'static str,
    /// The difficulty. Grade 1 is one operation on the whole grid. Grade 2 is one operation that
    /// depends on the grid's contents. Grade 3 compares or moves objects, or takes two steps.
    pub grade: u8,
    /// The shortest side at which an input has room for what the rule needs.
    pub least_side: usize,
    pub(crate) rule: Rule,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    /// Rearranges the cells of a grid of noise, in the same way in every puzzle.
    Fixed(fn(&Grid) -> Grid),
    /// Replaces colours according to a table, which is drawn anew for each puzzle.
    Recolour,
    /// Transforms a scene that is drawn on a black background to suit the rule.
    Scene(DrawInput, Transform),
}

type DrawInput = fn(Sketch) -> Grid;
/// Takes an input and the puzzle's ink, which is the colour that the rule paints with. Returns
/// `None` if the rule is ambiguous or undefined for that input.
type Transform = fn(&Grid, u8) -> Option<Grid>;

const fn fixed(name: &'static str, rule: fn(&Grid) -> Grid) -> Family {
    Family { name, grade: 1, least_side: 2, rule: Rule::Fixed(rule) }
}

const fn scene(
    name: &'static str,
    grade: u8,
    least_side: usize,
    draw_input: DrawInput,
    transform: Transform,
) -> Family {
    Family { name, grade, least_side, rule: Rule::Scene(draw_input, transform) }
}

impl Family {
    /// Every family, the easiest first.
    pub const ALL: &[Family] = &[
        fixed("flip-lr", Grid::flip_lr),
        fixed("flip-ud", Grid::flip_ud),
        fixed("rotate-left", |grid| grid.rotate(1)),
        fixed("rotate-half", |grid| grid.rotate(2)),
        fixed("rotate-right", |grid| grid.rotate(3)),
        fixed("transpose", Grid::transpose),
        fixed("mirror-right", mirror_right),
        fixed("repeat-right", |grid| beside(grid, grid)),
        fixed("mirror-down", |grid| above(grid, &grid.flip_ud())),
        fixed("mirror-up", |grid| above(&grid.flip_ud(), grid)),
        fixed("mirror-both", rules::mirror_both),
        fixed("pinwheel", rules::pinwheel),
        fixed("upscale", upscale),
        Family { name: "recolour", grade: 1, least_side: 2, rule: Rule::Recolour },
        // A scene's two numbers are its grade and its least side.
        scene("fall-down", 2, 3, Sketch::specks, |grid, _| Some(rules::fall(grid, Side::Bottom))),
        scene("fall-left", 2, 3, Sketch::specks, |grid, _| Some(rules::fall(grid, Side::Left))),
        scene("fall-up", 2, 3, Sketch::specks, |grid, _| Some(rules::fall(grid, Side::Top))),
        scene("fall-right", 2, 3, Sketch::specks, |grid, _| Some(rules::fall(grid, Side::Right))),
        scene("complete-mirror", 2, 4, Sketch::lopsided, |grid, _| {
            Some(rules::complete_mirror(grid))
        }),
        scene("crop", 2, 4, Sketch::patch, |grid, _| objects::crop(grid)),
        scene("denoise", 2, 6, Sketch::noisy_blobs, |grid, _| Some(objects::denoise(grid))),
        scene("outline", 2, 6, Sketch::blobs, |grid, ink| Some(rules::outline(grid, ink))),
        scene("hollow", 2, 7, Sketch::blocks, |grid, _| Some(rules::hollow(grid))),
        scene("fill-enclosed", 2, 7, Sketch::frames, |grid, ink| {
            Some(objects::fill_enclosed(grid, ink))
        }),
        scene("join-dots", 2, 5, Sketch::dot_pairs, |grid, _| Some(rules::join_dots(grid))),
        scene("count-cells", 2, 3, Sketch::few_cells, |grid, _| rules::count_cells(grid)),
        scene("commonest-colour", 2, 3, Sketch::mosaic, |grid, _| rules::commonest_colour(grid)),
        scene("self-tile", 2, 2, Sketch::motif, |grid, _| rules::self_tile(grid)),
        scene("largest-object", 3, 7, Sketch::blobs, |grid, _| objects::largest(grid)),
        scene("smallest-object", 3, 7, Sketch::blobs, |grid, _| objects::smallest(grid)),
        scene("mark-largest", 3, 7, Sketch::blobs, objects::mark_largest),
        scene("count-objects", 3, 7, Sketch::blobs, objects::count),
        scene("drop-objects", 3, 7, Sketch::blobs, |grid, _| Some(objects::settle(grid))),
        scene("repair-symmetry", 3, 6, Sketch::damaged, |grid, _| rules::repair_symmetry(grid)),
        scene("crop-mirror", 3, 4, Sketch::patch, |grid, _| {
            Some(mirror_right(&objects::crop(grid)?))
        }),
        scene("crop-upscale", 3, 4, Sketch::patch, |grid, _| Some(upscale(&objects::crop(grid)?))),
        scene("crop-self-tile", 3, 4, Sketch::patch, |grid, _| {
            rules::self_tile(&objects::crop(grid)?)
        }),
    ];

    pub fn named(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|family| family.name == name).ok_or_else(|| {
            let hint = suggest(name, Self::ALL.iter().map(|family| family.name));
            bad_input(format!("there is no puzzle family `{name}`"), hint)
        })
    }

    /// Whether the rule works only on square inputs.
    pub(crate) fn needs_squares(&self) -> bool {
        self.name == "pinwheel"
    }
}
